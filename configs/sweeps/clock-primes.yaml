# The clock on ten primes from 59 to 113; half the table, which the smallest ones need
config: clock-long
seeds: [100]
options: {data.train_fraction: 0.5, model.optimizer.weight_decay: 1.0, drift: null, fisher: null, snapshots: null}
grid:
  data.modulus: [59, 67, 71, 79, 83, 89, 97, 101, 107, 113]
