# Past fit on ten fresh seeds: AdamW and DDCAdam, each at its best; give it --data.path
config: lm-overtrain
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
options: {drift: null, fisher: null, trainer.val_check_interval: 500}
variants:
  adamw: {model.gauges: [], model.optimizer.lr: 2.5e-3, model.optimizer.weight_decay: 7.0}
  ddc-fold: {model.optimizer.lr: 2.0e-2, model.optimizer.weight_decay: 3.0}
