# Prime Fourier Embeddings with gated periods: only the modulus's factors stay in use
data:
  class_path: gaugelab.datamodules.IntegerSums
  init_args:
    modulus: 105
    max_operand: 4000
    batch_size: 256
model:
  class_path: gaugelab.lightning_modules.PrimeRows
  init_args:
    sparsity: 0.5
    sparsity_start: 300
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 1.0e-2
        betas: [0.9, 0.98]
        weight_decay: 0.1
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 50
        decay_fraction: 0.5
trainer:
  max_steps: 2000
  val_check_interval: 250
ablation:
  every: 2000
drift:
  per_decade: 2
fisher:
  every: 500
snapshots:
  per_decade: 2
