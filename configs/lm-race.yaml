# A language model of 2.5 million parameters, on which optimizers race; give it --data.path
extends: lm-quick
data:
  init_args:
    batch_size: 48
    val_windows: 384
model:
  init_args:
    transformer:
      depth: 3
      width: 256
    optimizer:
      init_args:
        lr: 4.0e-2
    schedule:
      init_args:
        warmup_steps: 10
trainer:
  max_steps: 100
  val_check_interval: 1000
  precision: bf16-mixed
drift: null
fisher: null
snapshots: null
