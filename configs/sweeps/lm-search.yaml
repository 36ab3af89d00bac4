# The search over rate and decay for DDCAdam and AdamW on lm-quick; give it --data.path
config: lm-quick
options:
  model.optimizer: DDCAdam
  model.optimizer.betas: [0.9, 0.98]
  trainer.max_steps: 600
  trainer.val_check_interval: 600
  drift: null
  fisher: null
  snapshots: null
variants:
  adamw: {model.gauges: []}
  adamw-decay-vectors: {model.gauges: [], model.decay_vectors: true}
  ddc-fold: {}
grid:
  model.optimizer.lr: [4.0e-3, 8.0e-3]
  model.optimizer.weight_decay: [0.1, 0.3]
refine: {halvings: {model.optimizer.lr: 1}, diagonals: false}
