# The search over rate and decay for the fewest steps to 95% on Clip to Grok's task
config: grok-clip
options: {trainer.callbacks.stopping_threshold: 0.95}
variants:
  adamw:
    model.optimizer: DDCAdam
    model.gauges: []
    grid: {model.optimizer.lr: [0.005, 0.01]}
  ddc-muon: {}
grid:
  model.optimizer.lr: [0.02, 0.04]
  model.optimizer.weight_decay: [1.0, 2.0]
refine: {by: grok/step_95, halvings: {model.optimizer.lr: 1}, diagonals: false}
