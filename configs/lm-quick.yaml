# A small byte-level language model, in a CPU minute; give it a file with --data.path
data:
  class_path: gaugelab.datamodules.TextFile
  init_args:
    context: 64
    batch_size: 16
    val_windows: 512
model:
  class_path: gaugelab.lightning_modules.LanguageModel
  init_args:
    transformer:
      depth: 2
      width: 96
      heads: 4
      norm: rms
      activation: squared_relu
      positions: rope
    optimizer:
      class_path: gaugelab.optim.DDCKronMuon
      init_args:
        lr: 3.0e-2
        weight_decay: 0.1
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 30
trainer:
  max_steps: 1200
  val_check_interval: 200
  log_every_n_steps: 10
  gradient_clip_val: 1.0
drift:
  per_decade: 2
fisher:
  top_k: 2
  probe_size: 4
  every: 400
snapshots:
  per_decade: 2
