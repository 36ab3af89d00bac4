# For GPUs: the clock paper's own recipe on ten primes and five seeds
config: clock-paper
seeds: [0, 1, 2, 3, 4]
grid:
  data.modulus: [59, 67, 71, 79, 83, 89, 97, 101, 107, 113]
