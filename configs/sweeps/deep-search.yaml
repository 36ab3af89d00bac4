# One search over rate and decay for DDCMuon and Muon at depth 24
config: grok-deep
seeds: [0]
variants:
  ddc-muon: {}
  muon: {model.gauges: []}
grid:
  model.optimizer.lr: [0.01, 0.02, 0.04]
  model.optimizer.weight_decay: [0.3, 1.0, 3.0]
