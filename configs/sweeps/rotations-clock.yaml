# Steps to grok under each treatment of the rotation gauge, and with no gauges
config: clock
seeds: [0, 1, 2, 3]
variants:
  body_frame: &short
    trainer.max_steps: 700
    trainer.val_check_interval: 25
    model.schedule.decay_fraction: 0
    drift: null
    fisher: null
    spectrum: null
    snapshots: null
  head_scalar: {<<: *short, model.optimizer.rotation: head_scalar}
  head_matrix: {<<: *short, model.optimizer.rotation: head_matrix}
  body_frame_topk: {<<: *short, model.optimizer.rotation: body_frame_topk}
  no_gauges: {<<: *short, model.gauges: []}
