# ViT-S/16 from scratch on ImageNet-100 for 100 epochs, for GPUs; give it --data.root
data:
  class_path: gaugelab.datamodules.ImageFolders
  init_args:
    classes: cmc
    image_size: 224
    batch_size: 512
    rand_augment: 9
    num_workers: 8
model:
  class_path: gaugelab.lightning_modules.ImageClassifier
  init_args:
    name: vit_small_patch16_224
    options:
      drop_path_rate: 0.1
    mixup: 0.8
    cutmix: 1.0
    label_smoothing: 0.1
    optimizer:
      class_path: gaugelab.optim.DDCKronMuon
      init_args:
        lr: 3.0e-3
        weight_decay: 0.05
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 1250
        shape: cosine
prefer_bf16: true
tf32: true
trainer:
  max_steps: 24750
  val_check_interval: 250
  gradient_clip_val: 1.0
drift:
  per_decade: 4
fisher:
  probe_size: 32
  layers: true
  every: 1250
