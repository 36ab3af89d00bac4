# The same with 8 layers, RoPE and DDCAdam, whose queries and keys have only the torus gauge
extends: grok-deep
model:
  init_args:
    transformer:
      depth: 8
      positions: rope
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 1.0e-2
        weight_decay: 1.0
trainer:
  max_steps: 800
