# One search over rate and decay for a language model trained past fit; give it --data.path
config: lm-overtrain
seeds: [0]
options: {drift: null, fisher: null, trainer.val_check_interval: 500}
variants:
  adamw: {model.gauges: []}
  ddc-fold: {}
grid:
  model.optimizer.lr: [1.25e-3, 2.5e-3, 5.0e-3, 1.0e-2, 2.0e-2, 4.0e-2]
  model.optimizer.weight_decay: [2.0, 3.0, 5.0, 7.0, 10.0]
