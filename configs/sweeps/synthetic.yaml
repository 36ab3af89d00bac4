# Gauge containment on the synthetic tasks: each optimizer at its best settings, on fresh seeds
seeds: [100, 101, 102, 103, 104]
variants:
  relu-log_norm: {config: synthetic-relu}
  relu-adamw-matched: {config: synthetic-relu, model.optimizer: torch.optim.AdamW}
  relu-adamw: &adamw
    config: synthetic-relu
    model.optimizer: torch.optim.AdamW
    model.optimizer.lr: 0.3
    model.optimizer.weight_decay: 0.01
  relu-fold: &fold
    config: synthetic-relu
    model.optimizer.scale_step: fold
    model.optimizer.lr: 0.3
    model.optimizer.weight_decay: 0.01
  norm-log_norm: {config: synthetic-norm}
  norm-adamw: {<<: *adamw, config: synthetic-norm}
  norm-fold: {<<: *fold, config: synthetic-norm}
