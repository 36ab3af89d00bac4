# One search over rate and decay for the fewest steps to grok, with and without gauges
config: clock-race
seeds: [0, 1]
variants:
  adamw: {model.gauges: []}
  ddc-adam: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
  ddc-muon: &muon {model.optimizer: DDCMuon, model.optimizer.adjust_lr_fn: match_rms_adamw}
  muon: {<<: *muon, model.gauges: []}
grid:
  model.optimizer.lr: [5.0e-3, 1.0e-2, 2.0e-2, 4.0e-2, 8.0e-2]
  model.optimizer.weight_decay: [0.5, 1.0, 2.0]
