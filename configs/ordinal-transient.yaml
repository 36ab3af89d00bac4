# The ordinal paper's transient: with LayerNorm and AdamW, generalisation comes and then goes
extends: ordinal
model:
  init_args:
    transformer:
      norm: layer
    decay_vectors: true
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 3.0e-3
        weight_decay: 3.0
    schedule: null
trainer:
  max_steps: 1500
