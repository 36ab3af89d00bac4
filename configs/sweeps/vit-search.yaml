# One search over learning rates for DDCMuon and AdamW on vit-quick; give it --data.root
config: vit-quick
seeds: [0]
variants:
  ddc: {}
  adamw: {model.optimizer: torch.optim.AdamW}
grid:
  model.optimizer.lr: [8.0e-4, 2.0e-3, 5.0e-3]
