# The BRo-JEPA paper's baselines and predictors, all with jepa-mlp's encoder and recipe
config: jepa-mlp
seeds: [100]
variants:
  supervised: {config: jepa-supervised}
  additive: {model.predictor: additive}
  consistency: {model.predictor: additive, model.consistency_weight: 0.01}
  consistency-strong: {model.predictor: additive, model.consistency_weight: 0.3}
  sfr: {model.predictor: sfr}
  sfr-learned: {model.predictor: sfr, model.angles: learned}
  mfr-learned: {model.angles: learned}
  mfr-random: {model.angles: random}
