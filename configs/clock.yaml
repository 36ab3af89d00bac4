# Multiplication mod 113 with DDCAdam: groks in a few hundred steps and grows a discrete-log clock
data:
  class_path: gaugelab.datamodules.ModularTable
  init_args:
    modulus: 113
    operation: mul
    train_fraction: 0.3
    batch_size: 512
model:
  class_path: gaugelab.lightning_modules.Grokking
  init_args:
    transformer:
      depth: 1
      width: 128
      heads: 4
    loss_dtype: float64
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 1.0e-2
        betas: [0.9, 0.98]
        weight_decay: 1.5
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 20
        decay_fraction: 0.5
trainer:
  max_steps: 700
  val_check_interval: 50
  log_every_n_steps: 10
drift:
  per_decade: 4
fisher:
  top_k: 3
  probe_size: 128
  trace_samples: 4
  per_decade: 1
spectrum:
  per_decade: 3
snapshots:
  per_decade: 8
