# Steps to 95% on Clip to Grok's task, on fresh seeds: AdamW and DDCMuon, each at its best
config: grok-clip
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
options: {trainer.callbacks.stopping_threshold: 0.95}
variants:
  adamw:
    model.optimizer: DDCAdam
    model.gauges: []
    model.optimizer.lr: 0.00354
    model.optimizer.weight_decay: 2.0
  ddc-muon: {}
