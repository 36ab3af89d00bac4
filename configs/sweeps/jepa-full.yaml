# For GPUs: BRo-JEPA's table with the paper's recipe
config: jepa-resnet
seeds: [0, 1, 2]
variants:
  mfr: {}
  mfr-learned: {model.angles: learned}
  sfr: {model.predictor: sfr}
  sfr-learned: {model.predictor: sfr, model.angles: learned}
  supervised: {model: SupervisedArithmetic, latent: null}
  additive: {model.predictor: additive}
  consistency: {model.predictor: additive, model.consistency_weight: 0.01}
grid:
  model.encoder: [mlp, resnet]
