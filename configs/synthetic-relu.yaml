# A ReLU student of a random teacher: DDCAdam holds its rescale gauge, AdamW drifts along it
data:
  class_path: gaugelab.datamodules.TeacherRegression
model:
  class_path: gaugelab.lightning_modules.Regression
  init_args:
    hidden: relu
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 0.03
        weight_decay: 0.1
        scale_step: log_norm
    schedule:
      class_path: gaugelab.optim.WarmupDecay
trainer:
  max_steps: 1500
  val_check_interval: 100
drift:
  per_decade: 4
fisher:
  per_decade: 1
snapshots:
  per_decade: 2
