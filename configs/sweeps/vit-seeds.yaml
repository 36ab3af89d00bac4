# vit-quick with DDCMuon, plain Muon and AdamW, on a fresh seed; give it --data.root
config: vit-quick
seeds: [100]
variants:
  ddc: {}
  muon: {model.gauges: []}
  adamw: {model.optimizer: torch.optim.AdamW, model.optimizer.lr: 8.0e-4}
