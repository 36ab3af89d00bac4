# The optimizers at their best on a small ViT, on fresh seeds; give it --data.root
config: vit-race
seeds: [100, 101, 102, 103, 104]
options: {model.optimizer.weight_decay: 0.1}
variants:
  adamw:
    model.optimizer: torch.optim.AdamW
    model.optimizer.lr: 0.004
    model.optimizer.betas: [0.64, 0.95]
    model.embedding_lr_factor: 3.0
    trainer.max_steps: 400
    model.schedule.warmup_steps: 40
  muon:
    model.optimizer: torch.optim.Muon
    model.optimizer.adjust_lr_fn: match_rms_adamw
    model.optimizer.lr: 0.032
    model.optimizer.momentum: 0.9
    model.embedding_lr_factor: 1.0
    trainer.max_steps: 260
    model.schedule.warmup_steps: 26
  soap:
    model.optimizer: pytorch_optimizer.KLSOAP
    model.optimizer.precondition_frequency: 2
    model.optimizer.lr: 0.032
    model.optimizer.betas: [0.9785, 0.95]
    model.embedding_lr_factor: 1.0
  kron-muon: {model.optimizer.lr: 0.0283, model.gauges: []}
  ddc-kron-muon: {model.optimizer.lr: 0.0283}
  ddc-kron-muon-120:
    model.optimizer.lr: 0.0283
    trainer.max_steps: 120
    model.schedule.warmup_steps: 12
  unwhitened: {model.optimizer.lr: 0.0283, model.optimizer.power: 0}
