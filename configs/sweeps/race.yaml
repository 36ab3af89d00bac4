# Steps to grok on ten fresh seeds: each optimizer at its best, DDC's parts, and a scrambled start
config: clock-race
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
variants:
  adamw: {model.gauges: []}
  ddc-adam: {}
  muon: &muon
    model.optimizer: DDCMuon
    model.optimizer.adjust_lr_fn: match_rms_adamw
    model.optimizer.lr: 0.0566
    model.gauges: []
  muon-matched: {<<: *muon, model.optimizer.lr: 0.04}
  ddc-muon: {<<: *muon, model.optimizer.lr: 0.04, model.gauges: [logit_shift, rescale, rotation]}
  ddc-kron-muon: {model.optimizer: DDCKronMuon, model.optimizer.lr: 0.08, model.optimizer.weight_decay: 0.5}
  log-norm: {model.optimizer.scale_step: log_norm, model.optimizer.lr: 0.02, model.optimizer.weight_decay: 0.5}
  rescale-only: {model.gauges: [rescale]}
  rotations-only: {model.gauges: [rotation]}
  head-scalar: {model.optimizer.rotation: head_scalar}
  head-matrix: {model.optimizer.rotation: head_matrix}
  body-frame-topk: {model.optimizer.rotation: body_frame_topk}
  adamw-scrambled: {model.gauges: [], trainer.callbacks+: Scramble, trainer.callbacks.spread: 2}
  ddc-adam-scrambled: {trainer.callbacks+: Scramble, trainer.callbacks.spread: 2}
  adamw-far: {model.gauges: [], trainer.callbacks+: Scramble, trainer.callbacks.spread: 4}
  ddc-adam-far: {trainer.callbacks+: Scramble, trainer.callbacks.spread: 4}
