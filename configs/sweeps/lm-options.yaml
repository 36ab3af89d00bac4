# DDCAdam's rotation constructions and scale steps on lm-quick; give it --data.path
config: lm-quick
seeds: [1, 2]
variants:
  body_frame: {}
  head_scalar: {model.optimizer.rotation: head_scalar}
  head_matrix: {model.optimizer.rotation: head_matrix}
  body_frame_topk: {model.optimizer.rotation: body_frame_topk}
  log_norm: {model.optimizer.scale_step: log_norm}
grid:
  trainer.max_steps: [800]
