# The same with a LayerNorm, and its norm-scale gauge
# Overlays: synthetic-relu
model:
  init_args:
    hidden: layer_norm
