# The learning coefficient of AdamW's and DDCAdam's minima after grokking, on five fresh seeds
config: grok-coefficient
seeds: [100, 101, 102, 103, 104]
variants:
  adamw: {model.gauges: []}
  ddc-adam: {}
