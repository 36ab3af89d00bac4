# A small Hugging Face Llama on bytes, from scratch; it needs the `hf` extra and --data.path
data:
  class_path: gaugelab.datamodules.TextFile
  init_args:
    context: 64
    batch_size: 32
    val_windows: 512
model:
  class_path: gaugelab.lightning_modules.HuggingFaceLanguageModel
  init_args:
    model_type: llama
    options:
      hidden_size: 96
      intermediate_size: 256
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
      attn_implementation: eager
    optimizer:
      class_path: gaugelab.optim.DDCKronMuon
      init_args:
        lr: 0.0566
    schedule:
      class_path: gaugelab.optim.WarmupDecay
      init_args:
        warmup_steps: 15
trainer:
  max_steps: 150
  val_check_interval: 1000
  log_every_n_steps: 10
  gradient_clip_val: 1.0
