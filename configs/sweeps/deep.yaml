# Depth-24 grokking on 11 fresh seeds: DDCMuon and Muon, each at its best
config: grok-deep
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110]
options: {model.optimizer.weight_decay: 0.5, trainer.val_check_interval: 100}
variants:
  muon: {model.gauges: []}
  muon-decay-vectors: {model.gauges: [], model.decay_vectors: true}
  ddc-muon: {model.optimizer.lr: 0.0283}
