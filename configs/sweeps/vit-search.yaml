# The search over rate and decay for DDCAdam and AdamW on a 32-pixel ViT; give it --data.root
config: vit-race
options:
  model.optimizer: DDCAdam
  model.schedule.warmup_steps: 50
  trainer.max_steps: 600
variants:
  adamw: {model.gauges: []}
  adamw-decay-vectors: {model.gauges: [], model.decay_vectors: true}
  ddc-adam: {}
grid:
  model.optimizer.lr: [1.0e-3, 2.0e-3]
  model.optimizer.weight_decay: [0.1, 0.5]
refine: {halvings: {model.optimizer.lr: 1}, diagonals: false}
