# The search over rate and decay for the fewest steps to grok, with and without gauges
config: clock-race
seeds: [0, 1]
variants:
  adamw: {model.gauges: []}
  ddc-adam: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
  ddc-muon: &muon
    model.optimizer: DDCMuon
    model.optimizer.adjust_lr_fn: match_rms_adamw
    grid: &faster {model.optimizer.lr: [0.02, 0.04]}
  muon: {<<: *muon, model.gauges: []}
  ddc-kron-muon: {model.optimizer: DDCKronMuon, grid: *faster}
grid:
  model.optimizer.lr: [0.01, 0.02]
  model.optimizer.weight_decay: [0.5, 1.0]
refine: {by: grok/step, halvings: {model.optimizer.lr: 1}, diagonals: false}
