# The search over rate and decay for a language model trained past fit; give it --data.path
config: lm-overtrain
options: {drift: null, fisher: null, trainer.val_check_interval: 1000}
variants:
  adamw: {model.gauges: []}
  adamw-decay-vectors: {model.gauges: [], model.decay_vectors: true}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm, grid: {model.optimizer.weight_decay: [0.5, 1.0]}}
grid:
  model.optimizer.lr: [5.0e-3, 1.0e-2, 2.0e-2]
  model.optimizer.weight_decay: [2.5, 5.0]
refine: true
