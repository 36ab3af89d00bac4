# BRo-JEPA's supervised baseline: classify the answer from the image and the step
extends: jepa-mlp
model:
  class_path: gaugelab.lightning_modules.SupervisedArithmetic
latent: null
