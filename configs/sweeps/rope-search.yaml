# One search over rate and decay for the RoPE torus, the forced full rotation and AdamW
config: grok-rope
seeds: [0]
variants:
  torus: {}
  full: {model: ForcedRotation, model.optimizer.tolerance: .inf}
  adamw: {model.gauges: []}
grid:
  model.optimizer.lr: [3.0e-3, 1.0e-2]
  model.optimizer.weight_decay: [0.3, 1.0, 3.0]
