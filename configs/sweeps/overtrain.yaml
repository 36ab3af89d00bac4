# Training past fit: the gap, readable cells and the Fisher at the minimum; give it --data.path
config: lm-overtrain
seeds: [100, 101, 102]
options: {drift: null}
variants:
  adamw: {model.gauges: []}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
  adamw-decay-5: {model.gauges: [], model.optimizer.weight_decay: 5.0}
  ddc-fold-decay-3: {model.optimizer.weight_decay: 3.0}
  ddc-log-norm-decay-1: {model.optimizer.scale_step: log_norm, model.optimizer.weight_decay: 1.0}
