# Depth-8 RoPE grokking on fresh seeds: the torus, the forced full rotation, and AdamW
config: grok-rope
seeds: [100, 101, 102, 103, 104, 105]
variants:
  torus: {}
  full: {model: ForcedRotation, model.optimizer.tolerance: .inf}
  adamw: {model.gauges: []}
  rotations-only: {model.gauges: [rotation, rope_rotation]}
