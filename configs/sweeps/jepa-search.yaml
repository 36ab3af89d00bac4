# One search over rate and decay for BRo-JEPA's MLP and each of its baselines
config: jepa-mlp
seeds: [0]
options: {trainer.max_steps: 800, trainer.val_check_interval: 800, drift: null, fisher: null, latent: null, snapshots: null}
variants:
  mfr: {}
  sfr: {model.predictor: sfr}
  supervised: {config: jepa-supervised}
  additive: {model.predictor: additive}
  consistency: {model.predictor: additive, model.consistency_weight: 0.3}
grid:
  model.optimizer.lr: [2.0e-3, 6.0e-3, 1.8e-2]
  model.optimizer.weight_decay: [0.0, 0.1]
refine: {by: val/accuracy}
