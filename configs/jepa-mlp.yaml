# BRo-JEPA with an MLP: trained on +1 and -1, it adds any k to a handwritten digit
data:
  class_path: gaugelab.datamodules.MnistArithmetic
  init_args:
    batch_size: 256
    augment: 0.5
model:
  class_path: gaugelab.lightning_modules.Jepa
  init_args:
    encoder: mlp
    predictor: mfr
    ema: 0.9
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 2.0e-3
        weight_decay: 0.1
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 100
trainer:
  max_steps: 4000
  val_check_interval: 500
latent:
  every: 50
drift:
  per_decade: 2
fisher:
  every: 1000
  probe_size: 64
snapshots:
  per_decade: 2
