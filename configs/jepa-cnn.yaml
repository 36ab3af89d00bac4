# BRo-JEPA with a small CNN and DDCMuon: the paper's best accuracy in minutes on a CPU
extends: jepa-mlp
data:
  init_args:
    batch_size: 128
    augment: 1.0
model:
  init_args:
    encoder: cnn
    optimizer:
      class_path: gaugelab.optim.DDCMuon
      init_args:
        lr: 1.0e-2
        weight_decay: 0.1
        adam_lr_factor: 0.3
trainer:
  max_steps: 6000
  val_check_interval: 1000
fisher:
  every: 2000
