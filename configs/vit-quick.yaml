# A small timm ViT, in CPU minutes on any class folders; give it a tree with --data.root
data:
  class_path: gaugelab.datamodules.ImageFolders
  init_args:
    classes: all
    image_size: 64
    batch_size: 64
    min_crop: 0.35
    rand_augment: 0
model:
  class_path: gaugelab.lightning_modules.ImageClassifier
  init_args:
    name: vit_tiny_patch16_224
    options:
      patch_size: 8
      embed_dim: 96
      depth: 4
      num_heads: 3
      mlp_ratio: 2
      class_token: false
      global_pool: avg
    mixup: 0
    cutmix: 0
    optimizer:
      class_path: gaugelab.optim.DDCKronMuon
      init_args:
        lr: 2.0e-2
        weight_decay: 0.1
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 50
        shape: cosine
trainer:
  max_steps: 900
  val_check_interval: 150
  log_every_n_steps: 10
  gradient_clip_val: 1.0
drift:
  per_decade: 2
fisher:
  top_k: 2
  probe_size: 16
  layers: true
  every: 300
