# The small ViT at 32 pixels, on which optimizers race; give it --data.root
extends: vit-quick
data:
  init_args:
    image_size: 32
model:
  init_args:
    optimizer:
      init_args:
        lr: 0.0283
    schedule:
      init_args:
        warmup_steps: 20
trainer:
  max_steps: 200
  val_check_interval: 1000
drift: null
fisher: null
