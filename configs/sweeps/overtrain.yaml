# Training past fit: the gap, readable cells and the Fisher at the minimum; give it --data.path
config: lm-overtrain
seeds: [100, 101, 102]
options: {drift: null}
variants:
  adamw: {model.gauges: []}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
  adamw-best: {model.gauges: [], model.optimizer.weight_decay: 10.0}
  ddc-fold-best: {model.optimizer.weight_decay: 3.0}
  ddc-log-norm-best: {model.optimizer.scale_step: log_norm, model.optimizer.weight_decay: 1.0}
  adamw-decay-3: {model.gauges: [], model.optimizer.weight_decay: 3.0}
  rotations-only-decay-3: {model.gauges: [rotation, rope_rotation], model.optimizer.weight_decay: 3.0}
