# a^b mod 113 with two layers: the Discrete-Log Clock paper's tentative extension
extends: clock-long
data:
  init_args:
    operation: pow
    train_fraction: 0.7
model:
  init_args:
    transformer:
      depth: 2
      norm: rms
    optimizer:
      class_path: gaugelab.optim.DDCMuon
      init_args:
        lr: 1.0e-2
        betas: [0.9, 0.98]
        weight_decay: 0.3
trainer:
  val_check_interval: 100
