# Gauge containment on the synthetic tasks: each optimizer at its best settings, on fresh seeds
seeds: [100, 101, 102, 103, 104]
options: {fisher: null, snapshots: null}
variants:
  relu-adamw: &adamw
    config: synthetic-relu
    model.optimizer: torch.optim.AdamW
    model.optimizer.lr: 0.3
    model.optimizer.weight_decay: 0.01
  relu-adamw-decay-vectors: {<<: *adamw, model.decay_vectors: true, model.optimizer.weight_decay: 0.05}
  relu-fold: &fold
    config: synthetic-relu
    model.optimizer.scale_step: fold
    model.optimizer.lr: 0.3
    model.optimizer.weight_decay: 0.002
  relu-log_norm: {config: synthetic-relu, model.optimizer.lr: 0.3, model.optimizer.weight_decay: 0.05}
  norm-adamw: {<<: *adamw, config: synthetic-norm, model.optimizer.lr: 0.9}
  norm-adamw-decay-vectors:
    <<: *adamw
    config: synthetic-norm
    model.decay_vectors: true
    model.optimizer.lr: 0.1
    model.optimizer.weight_decay: 8.0e-5
  norm-fold: {<<: *fold, config: synthetic-norm, model.optimizer.weight_decay: 0.01}
  norm-log_norm: {config: synthetic-norm}
