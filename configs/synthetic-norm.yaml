# The same with a LayerNorm, and its norm-scale gauge
extends: synthetic-relu
model:
  init_args:
    hidden: layer_norm
    optimizer:
      init_args:
        lr: 0.3
        weight_decay: 0.01
