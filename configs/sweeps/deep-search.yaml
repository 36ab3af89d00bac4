# The search over rate and decay for DDCMuon and Muon at depth 24
config: grok-deep
options: {trainer.val_check_interval: 400}
variants:
  muon: {model.gauges: []}
  muon-decay-vectors: {model.gauges: [], model.decay_vectors: true}
  ddc-muon: {}
grid:
  model.optimizer.lr: [0.01, 0.02]
  model.optimizer.weight_decay: [0.5, 1.0]
refine: {halvings: {model.optimizer.lr: 1}, diagonals: false}
