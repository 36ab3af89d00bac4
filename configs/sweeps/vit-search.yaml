# One search over rate and decay for DDCAdam and AdamW on a 32-pixel ViT; give it --data.root
config: vit-quick
seeds: [0]
options:
  data.image_size: 32
  model.optimizer: DDCAdam
  trainer.max_steps: 600
  trainer.val_check_interval: 300
  drift: null
  fisher: null
variants:
  adamw: {model.gauges: []}
  ddc-adam: {}
grid:
  model.optimizer.lr: [3.0e-4, 1.0e-3, 3.0e-3]
  model.optimizer.weight_decay: [0.05, 0.5]
