# The clock at half the rate for 2,000 steps: for harder tables
extends: clock
model:
  init_args:
    optimizer:
      init_args:
        lr: 5.0e-3
        weight_decay: 2.0
    schedule:
      init_args:
        warmup_steps: 50
trainer:
  max_steps: 2000
