# The search over rate and decay for DDCAdam and AdamW on the synthetic tasks
variants:
  relu-log_norm: {config: synthetic-relu}
  relu-fold: {config: synthetic-relu, model.optimizer.scale_step: fold}
  relu-adamw: &adamw {config: synthetic-relu, model.optimizer: torch.optim.AdamW}
  relu-adamw-decay-vectors: {<<: *adamw, model.decay_vectors: true}
  norm-log_norm: {config: synthetic-norm}
  norm-fold: {config: synthetic-norm, model.optimizer.scale_step: fold}
  norm-adamw: {<<: *adamw, config: synthetic-norm}
  norm-adamw-decay-vectors: {<<: *adamw, config: synthetic-norm, model.decay_vectors: true}
options: {drift: null, fisher: null, snapshots: null, trainer.val_check_interval: 1500}
grid:
  model.optimizer.lr: [0.1, 0.3]
  model.optimizer.weight_decay: [0.01, 0.05]
refine: {halvings: {model.optimizer.lr: 1}, diagonals: false}
