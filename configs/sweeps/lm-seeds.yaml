# lm-quick with DDCAdam and with AdamW, each at its best rate, on fresh seeds; give it --data.path
config: lm-quick
seeds: [100, 101]
variants:
  ddc: {}
  adamw: {model.optimizer: torch.optim.AdamW, model.optimizer.lr: 3.0e-3}
