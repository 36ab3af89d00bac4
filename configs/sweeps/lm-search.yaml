# One search over learning rates for DDCAdam and AdamW on lm-quick; give it --data.path
config: lm-quick
seeds: [0]
variants:
  ddc: {}
  adamw: {model.optimizer: torch.optim.AdamW}
grid:
  trainer.max_steps: [800]
  model.optimizer.lr: [3.0e-3, 6.0e-3, 1.2e-2]
