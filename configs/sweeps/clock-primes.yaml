# The clock's recipe, unchanged, on other primes
config: clock
seeds: [100]
grid:
  data.modulus: [97, 101, 107, 127, 151, 211]
