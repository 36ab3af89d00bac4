# The Discrete-Log Clock paper's recipe: full-batch AdamW for 40,000 steps
extends: clock
data:
  init_args:
    batch_size: null
model:
  init_args:
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 1.0e-3
        betas: [0.9, 0.98]
        weight_decay: 1.0
    schedule: null
trainer:
  max_steps: 40000
  val_check_interval: 100
  log_every_n_steps: 20
fisher:
  every: 1000
spectrum:
  every: 500
  figures_every: 5000
snapshots:
  every: 2000
