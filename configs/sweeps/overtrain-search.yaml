# One search over rate and decay for a language model trained past fit; give it --data.path
config: lm-overtrain
seeds: [0]
options: {drift: null, fisher: null, trainer.val_check_interval: 500}
variants:
  adamw: {model.gauges: []}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
grid:
  model.optimizer.lr: [3.0e-3, 1.0e-2, 3.0e-2]
  model.optimizer.weight_decay: [0.1, 1.0, 3.0, 10.0]
