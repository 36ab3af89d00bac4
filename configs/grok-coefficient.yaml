# The learning coefficient through memorisation and grokking, on multiplication mod 59
extends: clock-long
data:
  init_args:
    modulus: 59
    train_fraction: 0.5
model:
  init_args:
    transformer:
      width: 64
    optimizer:
      init_args:
        lr: 3.0e-3
        weight_decay: 1.0
llc:
  every: 250
  steps: 400
  localization: 64
drift: null
fisher: null
spectrum: null
