# a^b mod 113 with two layers: the Discrete-Log Clock paper's tentative extension
# Overlays: clock
data:
  init_args:
    operation: pow
    train_fraction: 0.7
model:
  init_args:
    transformer:
      depth: 2
    optimizer:
      init_args:
        lr: 3.0e-3
        weight_decay: 1.0
trainer:
  max_steps: 3000
  val_check_interval: 100
