# A language model trained far past fit on 8,000 bytes, with singular orders; give it --data.path
extends: lm-quick
data:
  init_args:
    context: 32
    val_windows: 256
    max_train_tokens: 8000
model:
  init_args:
    transformer:
      depth: 3
      width: 48
      heads: 2
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 1.0e-2
        betas: [0.9, 0.98]
trainer:
  max_steps: 1000
  val_check_interval: 100
fisher:
  top_k: 2
  probe_size: 16
  layers: true
  canonical: true
  every: 100
  trace_samples: 4
snapshots: null
