# Training past fit: the gap, readable cells and the Fisher at the minimum; give it --data.path
config: lm-overtrain
seeds: [100, 101, 102, 103, 104]
options: {drift: null, trainer.val_check_interval: 500}
variants:
  adamw-best: {model.gauges: [], model.optimizer.lr: 0.00707, model.optimizer.weight_decay: 5.0}
  adamw-decay-vectors-best:
    model.gauges: []
    model.decay_vectors: true
    model.optimizer.lr: 0.02
    model.optimizer.weight_decay: 1.25
  ddc-fold-best: {model.optimizer.lr: 0.0283, model.optimizer.weight_decay: 2.5}
  ddc-log-norm-best:
    model.optimizer.scale_step: log_norm
    model.optimizer.lr: 0.02
    model.optimizer.weight_decay: 1.0
  adamw: {model.gauges: []}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
