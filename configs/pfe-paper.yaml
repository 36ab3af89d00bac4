# The Prime Fourier Embeddings paper's plain recipe: Adam for 40 epochs, no gates
extends: pfe
data:
  init_args:
    max_operand: 1000
    batch_size: 1024
model:
  init_args:
    sparsity: 0.0
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 3.0e-3
        betas: [0.9, 0.999]
        weight_decay: 0.0
    schedule: null
trainer:
  max_steps: 2500
ablation:
  every: 2500
