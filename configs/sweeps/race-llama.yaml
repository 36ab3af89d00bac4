# The optimizers at their best on a small Llama, on fresh seeds; give it --data.path
config: lm-llama
seeds: [100, 101, 102, 103, 104]
options: {model.optimizer.weight_decay: 0.1}
variants:
  adamw:
    model.optimizer: torch.optim.AdamW
    model.optimizer.lr: 0.00566
    model.optimizer.betas: [0.8, 0.95]
    model.embedding_lr_factor: 3.0
    trainer.max_steps: 300
    model.schedule.warmup_steps: 30
  muon:
    model.optimizer: torch.optim.Muon
    model.optimizer.adjust_lr_fn: match_rms_adamw
    model.optimizer.lr: 0.0226
    model.optimizer.momentum: 0.8
    model.embedding_lr_factor: 1.0
    trainer.max_steps: 195
    model.schedule.warmup_steps: 20
  soap:
    model.optimizer: pytorch_optimizer.KLSOAP
    model.optimizer.precondition_frequency: 2
    model.optimizer.lr: 0.01
    model.optimizer.betas: [0.64, 0.95]
    model.embedding_lr_factor: 3.0
  kron-muon: {model.optimizer.lr: 0.08, model.gauges: []}
  ddc-kron-muon: {model.optimizer.lr: 0.0566}
  ddc-kron-muon-195:
    model.optimizer.lr: 0.0566
    trainer.max_steps: 195
    model.schedule.warmup_steps: 20
