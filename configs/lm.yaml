# A depth-12 language model for a GPU, with the per-layer Fisher and the singular orders
extends: lm-quick
data:
  init_args:
    context: 256
    batch_size: 64
model:
  init_args:
    transformer:
      depth: 12
      width: 768
      heads: 12
      init_std: 0.02
    optimizer:
      init_args:
        lr: 3.0e-3
    schedule:
      init_args:
        warmup_steps: 500
        shape: cosine
prefer_bf16: true
tf32: true
trainer:
  max_steps: 20000
  val_check_interval: 500
  log_every_n_steps: 50
fisher:
  top_k: 5
  probe_size: 16
  layers: true
  every: 1000
snapshots: null
