# A 32-pixel ViT's loss and compression at both sides' best, on fresh seeds; give it --data.root
config: vit-quick
seeds: [100, 101, 102, 103, 104]
options:
  data.image_size: 32
  model.optimizer: DDCAdam
  trainer.max_steps: 600
  trainer.val_check_interval: 600
  drift: null
  fisher.probe_size: 64
  fisher.every: 600
  fisher.top_k: 1
variants:
  adamw: {model.gauges: [], model.optimizer.lr: 1.0e-3, model.optimizer.weight_decay: 4.0e-3}
  ddc-adam: {model.optimizer.lr: 2.0e-3, model.optimizer.weight_decay: 8.0e-4}
