# For GPUs: the depth-12 language model trained past fit on two million tokens; give it --data.path
config: lm
seeds: [0, 1, 2]
options:
  model.optimizer: DDCAdam
  model.optimizer.betas: [0.9, 0.95]
  data.max_train_tokens: 2000000
  fisher.canonical: true
variants:
  adamw: {model.gauges: []}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
grid:
  model.optimizer.lr: [3.0e-4, 1.0e-3]
  model.optimizer.weight_decay: [0.1, 1.0]
