# Fine-tune a Hugging Face causal LM, whole or with LoRA; it needs the `hf` extra and --data.path
data:
  class_path: gaugelab.datamodules.TextFile
  init_args:
    context: 128
    batch_size: 8
    val_windows: 64
model:
  class_path: gaugelab.lightning_modules.HuggingFaceLanguageModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
    optimizer:
      class_path: gaugelab.optim.DDCAdam
      init_args:
        lr: 1.0e-4
        weight_decay: 0.01
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 20
trainer:
  max_steps: 200
  val_check_interval: 50
  log_every_n_steps: 5
  gradient_clip_val: 1.0
prefer_bf16: true
tf32: true
drift:
  every: 100
