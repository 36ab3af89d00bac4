# Depth-24 grokking on 11 fresh seeds: DDCMuon and Muon, each at both sides' best decay
config: grok-deep
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110]
variants:
  muon: {model.gauges: []}
  ddc-muon: {}
  rotations-only: {model.gauges: [rotation]}
  muon-decay-1: {model.gauges: [], model.optimizer.weight_decay: 1.0}
  ddc-muon-decay-1: {model.optimizer.weight_decay: 1.0}
