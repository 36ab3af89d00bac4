# Addition mod 31 with 24 narrow layers and DDCMuon: the DDC paper's deep grokking, on a CPU
data:
  class_path: gaugelab.datamodules.ModularTable
  init_args:
    modulus: 31
    operation: add
    train_fraction: 0.6
    batch_size: 128
model:
  class_path: gaugelab.lightning_modules.Grokking
  init_args:
    transformer:
      depth: 24
      width: 32
      heads: 2
      mlp_ratio: 2
      norm: rms
    loss_dtype: float64
    optimizer:
      class_path: gaugelab.optim.DDCMuon
      init_args:
        lr: 2.0e-2
        betas: [0.9, 0.98]
        weight_decay: 0.3
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 30
        decay_fraction: 0.3
trainer:
  max_steps: 400
  val_check_interval: 20
  log_every_n_steps: 10
