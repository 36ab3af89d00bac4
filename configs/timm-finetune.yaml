# Fine-tune a pretrained timm model on your photographs; give it class folders with --data.root
data:
  class_path: gaugelab.datamodules.ImageFolders
  init_args:
    classes: all
    image_size: null  # the model's own
    batch_size: 32
    min_crop: 0.35
    rand_augment: 0
model:
  class_path: gaugelab.lightning_modules.ImageClassifier
  init_args:
    name: resnet18.a1_in1k
    pretrained: true
    mixup: 0
    cutmix: 0
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 1.0e-3
        weight_decay: 0.01
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 10
trainer:
  max_steps: 100
  val_check_interval: 50
  log_every_n_steps: 5
  gradient_clip_val: 1.0
prefer_bf16: true
tf32: true
drift:
  every: 50
