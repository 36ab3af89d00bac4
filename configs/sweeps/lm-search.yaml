# One search over rate and decay for DDCAdam and AdamW on lm-quick; give it --data.path
config: lm-quick
seeds: [0]
options: {trainer.max_steps: 600, trainer.val_check_interval: 300, drift: null, fisher: null, snapshots: null}
variants:
  adamw: {model.gauges: []}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
grid:
  model.optimizer.lr: [2.0e-3, 4.0e-3, 8.0e-3]
  model.optimizer.weight_decay: [0.03, 0.3]
