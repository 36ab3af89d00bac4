# Steps to grok: the clock at a constant rate and without measurements, stopped at 99%
extends: clock
model:
  init_args:
    optimizer:
      init_args:
        weight_decay: 1.0
    schedule:
      init_args:
        decay_fraction: 0
trainer:
  max_steps: 600
  val_check_interval: 20
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/accuracy
        mode: max
        stopping_threshold: 0.99
        patience: 1000000
drift: null
fisher: null
spectrum: null
snapshots: null
