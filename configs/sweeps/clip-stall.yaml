# Why some seeds stall near 98%: DDCMuon with one rate for Muon and Adam, and two remedies
config: grok-clip
seeds: [3, 100, 101, 102, 103, 104, 105]
options:
  data.operation: mul
  model.transformer.activation: relu
  model.transformer.bias: false
  model.optimizer.lr: 0.02
  model.optimizer.weight_decay: 1.0
  model.optimizer.adjust_lr_fn: original
  trainer.callbacks: []
  trainer.max_steps: 300
  trainer.val_check_interval: 20
variants:
  one-rate: {}
  slower-adam: {model.optimizer.adam_lr_factor: 0.25}
  decayed: {model.schedule.decay_fraction: 0.5}
