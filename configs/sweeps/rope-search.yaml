# The search over rate and decay for the RoPE torus, the forced full rotation and AdamW
config: grok-rope
options: {trainer.val_check_interval: 800}
variants:
  torus: {}
  full: {model: ForcedRotation, model.optimizer.tolerance: .inf}
  adamw: {model.gauges: []}
  adamw-decay-vectors: {model.gauges: [], model.decay_vectors: true}
grid:
  model.optimizer.lr: [5.0e-3, 1.0e-2]
  model.optimizer.weight_decay: [1.0, 2.0]
refine: {halvings: {model.optimizer.lr: 1}, diagonals: false}
