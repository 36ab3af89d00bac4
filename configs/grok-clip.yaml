# Clip to Grok's task: multiplication mod 97 from half the table, with two layers and LayerNorm
extends: clock-race
data:
  init_args:
    modulus: 97
    operation: mul_from_zero
    train_fraction: 0.5
model:
  init_args:
    transformer:
      depth: 2
      norm: layer
      activation: gelu
      bias: true
    optimizer:
      class_path: gaugelab.optim.DDCMuon
      init_args:
        lr: 2.0e-2
        adjust_lr_fn: match_rms_adamw
trainer:
  val_check_interval: 10
