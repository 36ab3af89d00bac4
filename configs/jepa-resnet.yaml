# The BRo-JEPA paper's recipe: ResNet-18 and AdamW for 25 epochs, for a GPU
extends: jepa-mlp
data:
  init_args:
    batch_size: 128
    augment: 0.0
model:
  init_args:
    encoder: resnet
    ema: 0.99
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 1.0e-4
        weight_decay: 0.0
    schedule: null
trainer:
  max_steps: 10750
  val_check_interval: 430
fisher:
  every: 2150
snapshots: null
tf32: true
