# BRo-JEPA's table and learned angles with the MLP encoder; score each run with `gaugelab test`
config: jepa-mlp
seeds: [100, 101]
options:
  model.optimizer.lr: 6.0e-3
  model.optimizer.weight_decay: 0.0
  trainer.val_check_interval: 4000
  drift: null
  fisher: null
  snapshots: null
variants:
  mfr: {}
  mfr-learned: {model.angles: learned}
  mfr-random: {model.angles: random}
  sfr: {model.predictor: sfr, model.optimizer.lr: 2.0e-3, model.optimizer.weight_decay: 0.1}
  sfr-learned: {model.predictor: sfr, model.optimizer.lr: 2.0e-3, model.optimizer.weight_decay: 0.1, model.angles: learned}
  supervised: {config: jepa-supervised}
  additive: {model.predictor: additive, model.optimizer.lr: 2.0e-3}
  consistency: {model.predictor: additive, model.optimizer.weight_decay: 0.1, model.consistency_weight: 0.3}
