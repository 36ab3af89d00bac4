# A 32-pixel ViT's loss and compression at both sides' best, on fresh seeds; give it --data.root
config: vit-quick
seeds: [100, 101, 102]
options:
  data.image_size: 32
  model.optimizer: DDCAdam
  model.optimizer.lr: 1.0e-3
  model.optimizer.weight_decay: 0.05
  trainer.max_steps: 600
  trainer.val_check_interval: 300
  drift: null
  fisher.probe_size: 64
  fisher.every: 600
  fisher.top_k: 1
variants:
  adamw: {model.gauges: []}
  ddc-adam: {}
  rotations-only: {model.gauges: [rotation]}
