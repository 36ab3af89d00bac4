# For GPUs: depth-8 RoPE grokking mod 113 at width 128, five seeds at each rate and decay
config: grok-rope
seeds: [0, 1, 2, 3, 4]
options:
  data.modulus: 113
  data.train_fraction: 0.3
  data.batch_size: 512
  model.transformer.width: 128
  model.transformer.heads: 4
  model.transformer.mlp_ratio: 4
  trainer.max_steps: 10000
  trainer.val_check_interval: 100
variants:
  torus: {}
  full: {model: ForcedRotation, model.optimizer.tolerance: .inf}
grid:
  model.optimizer.lr: [1.0e-3, 3.0e-3]
  model.optimizer.weight_decay: [1.0, 3.0]
