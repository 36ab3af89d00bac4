# For GPUs: depth-24 grokking mod 113 at width 128, 11 seeds at each rate and decay
config: grok-deep
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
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
  muon: {model.gauges: []}
  ddc-muon: {}
grid:
  model.optimizer.lr: [0.003, 0.01, 0.03]
  model.optimizer.weight_decay: [0.1, 0.3, 1.0]
