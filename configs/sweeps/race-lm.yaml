# The optimizers at their best on our language model, on fresh seeds; give it --data.path
config: lm-race
seeds: [100, 101, 102]
options: {model.optimizer.weight_decay: 0.1}
variants:
  adamw:
    model.optimizer: torch.optim.AdamW
    model.optimizer.lr: 0.002
    model.optimizer.betas: [0.64, 0.95]
    model.embedding_lr_factor: 3.0
    trainer.max_steps: 200
    model.schedule.warmup_steps: 20
  muon:
    model.optimizer: torch.optim.Muon
    model.optimizer.adjust_lr_fn: match_rms_adamw
    model.optimizer.lr: 0.016
    model.optimizer.momentum: 0.8
    model.embedding_lr_factor: 0.333
    trainer.max_steps: 130
    model.schedule.warmup_steps: 13
  soap:
    model.optimizer: pytorch_optimizer.KLSOAP
    model.optimizer.precondition_frequency: 5
    model.optimizer.lr: 0.00566
    model.optimizer.betas: [0.8, 0.95]
    model.embedding_lr_factor: 1.0
  kron-muon: {model.optimizer.lr: 0.04, model.gauges: []}
  ddc-kron-muon: {model.optimizer.lr: 0.04}
  ddc-kron-muon-130:
    model.optimizer.lr: 0.04
    trainer.max_steps: 130
    model.schedule.warmup_steps: 13
