# Why runs collapse after grokking: AdamW at a constant rate, with one change at a time
config: grok-rope
seeds: [100, 101, 102, 103, 104]
options:
  model.gauges: []
  model.optimizer.lr: 1.0e-2
  model.optimizer.weight_decay: 1.0
  model.schedule.decay_fraction: 0
  trainer.max_steps: 1000
  trainer.val_check_interval: 10
variants:
  rope: {}
  learned-positions: {model.transformer.positions: learned}
  short-memory: {model.optimizer.betas: [0.8, 0.8]}
  clipped: {trainer.gradient_clip_val: 0.1}
