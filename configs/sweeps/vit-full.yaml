# For GPUs: ViT-S on ImageNet-100 with DDCAdam and AdamW; give it --data.root
config: vit-imagenet100
seeds: [0, 1, 2]
options: {model.optimizer: DDCAdam}
variants:
  adamw: {model.gauges: []}
  ddc-adam: {}
grid:
  model.optimizer.lr: [5.0e-4, 1.0e-3]
  model.optimizer.weight_decay: [0.05, 0.3]
