# Transitive inference: trained on neighbours only, the embeddings line up in the hidden order
data:
  class_path: gaugelab.datamodules.OrdinalPairs
  init_args:
    num_items: 15
model:
  class_path: gaugelab.lightning_modules.Ordinal
  init_args:
    transformer:
      width: 32
      heads: 2
      activation: gelu
      init_std: 0.02
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 3.0e-3
        weight_decay: 1.0
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        decay_fraction: 0.5
trainer:
  max_steps: 800
  val_check_interval: 20
  log_every_n_steps: 10
ordinal:
  every: 50
drift:
  per_decade: 2
fisher:
  per_decade: 1
snapshots:
  per_decade: 4
