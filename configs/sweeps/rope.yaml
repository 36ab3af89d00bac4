# Depth-8 RoPE grokking on fresh seeds: the torus, the forced full rotation, and AdamW
config: grok-rope
seeds: [100, 101, 102, 103, 104]
options: {trainer.val_check_interval: 40}
variants:
  torus: {model.optimizer.lr: 5.0e-3, model.optimizer.weight_decay: 2.0}
  full: {model: ForcedRotation, model.optimizer.tolerance: .inf}
  adamw: &adamw {model.gauges: [], model.optimizer.weight_decay: 0.5}
  adamw-decay-vectors: {<<: *adamw, model.decay_vectors: true}
