# The gated PFE recipe on each of the 16 primes and the paper's ten composites
config: pfe
seeds: [200]
grid:
  data.modulus: [3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59,
                 15, 21, 33, 35, 55, 77, 105, 165, 231, 385]
