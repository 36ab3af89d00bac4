# The PFE paper's second grid: its ten composite moduli by operand range
config: pfe-paper
seeds: [200]
options:
  model.primes: [3, 5, 7, 11, 13, 17, 19, 23]
  trainer.val_check_interval: 1250
  drift: null
  fisher: null
  snapshots: null
grid:
  data.modulus: [15, 21, 33, 35, 55, 77, 105, 165, 231, 385]
  data.max_operand: [100, 500, 4000]
