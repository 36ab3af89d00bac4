# The search for each optimizer's settings on a small Llama; give it --data.path
config: lm-llama
options: {model.optimizer.weight_decay: 0.1}
variants:
  adamw:
    model.optimizer: torch.optim.AdamW
    trainer.max_steps: 300
    model.schedule.warmup_steps: 30
    grid:
      model.optimizer.lr: [0.002, 0.004]
      model.optimizer.betas: [[0.8, 0.95], [0.9, 0.95]]
      model.embedding_lr_factor: [3.0, 9.0]
  muon:
    model.optimizer: torch.optim.Muon
    model.optimizer.adjust_lr_fn: match_rms_adamw
    trainer.max_steps: 195
    model.schedule.warmup_steps: 20
    grid:
      model.optimizer.lr: [0.008, 0.016]
      model.optimizer.momentum: [0.8, 0.9]
      model.embedding_lr_factor: [1.0, 3.0]
  soap:
    model.optimizer: pytorch_optimizer.KLSOAP
    model.optimizer.precondition_frequency: 2
    grid:
      model.optimizer.lr: [0.005, 0.01]
      model.optimizer.betas: [[0.8, 0.95], [0.9, 0.95]]
      model.embedding_lr_factor: [1.0, 3.0]
  kron-muon: {model.gauges: [], grid: &rates {model.optimizer.lr: [0.04, 0.08]}}
  ddc-kron-muon: {grid: *rates}
refine: {halvings: {model.optimizer.lr: 1}, diagonals: false}
