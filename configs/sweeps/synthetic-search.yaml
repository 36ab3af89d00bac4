# One search over learning rate and decay for DDCAdam and AdamW on the synthetic tasks
seeds: [0]
variants:
  ddc:
    model.optimizer.scale_step: fold
  ddc_log_norm:
    model.optimizer.scale_step: log_norm
  adamw:
    model.optimizer: torch.optim.AdamW
grid:
  config: [synthetic-relu, synthetic-norm]
  model.optimizer.lr: [0.03, 0.1, 0.3]
  model.optimizer.weight_decay: [0.001, 0.01, 0.1]
