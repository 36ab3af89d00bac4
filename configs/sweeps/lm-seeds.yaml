# DDCAdam, its options and AdamW at one rate and decay, on five seeds; give it --data.path
config: lm-quick
seeds: [100, 101, 102, 103, 104]
options:
  model.optimizer: DDCAdam
  model.optimizer.betas: [0.9, 0.98]
  model.optimizer.lr: 4.0e-3
  model.optimizer.weight_decay: 0.3
  trainer.max_steps: 600
  trainer.val_check_interval: 300
  drift: null
  fisher: null
  snapshots: null
variants:
  adamw: {model.gauges: []}
  adamw-decay-vectors: {model.gauges: [], model.decay_vectors: true}
  ddc-fold: {}
  ddc-log-norm: {model.optimizer.scale_step: log_norm}
  rotations-only: {model.gauges: [rotation, rope_rotation]}
  head-scalar: {model.optimizer.rotation: head_scalar}
  head-matrix: {model.optimizer.rotation: head_matrix}
  body-frame-topk: {model.optimizer.rotation: body_frame_topk}
