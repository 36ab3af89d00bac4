# The PFE paper's first grid, thinned: rows in the basis by operand range, for prime moduli
config: pfe-paper
seeds: [200]
options: {trainer.max_steps: 1560, trainer.val_check_interval: 780, drift: null, fisher: null, snapshots: null}
variants:
  4-rows-mod-5: {data.modulus: 5, model.primes: &four [3, 5, 7, 11]}
  4-rows-mod-11: {data.modulus: 11, model.primes: *four}
  10-rows-mod-11: {data.modulus: 11, model.primes: &ten [3, 5, 7, 11, 13, 17, 19, 23, 29, 31]}
  10-rows-mod-31: {data.modulus: 31, model.primes: *ten}
  16-rows-mod-11: {data.modulus: 11}
  16-rows-mod-59: {data.modulus: 59}
grid:
  data.max_operand: [100, 500, 4000]
