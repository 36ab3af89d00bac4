# Items by weight decay, for our recipe and for the one with the paper's transient
seeds: [100, 101, 102]
options: {drift: null, fisher: null, snapshots: null, ordinal.every: 200}
grid:
  config: [ordinal, ordinal-transient]
  data.num_items: [10, 15, 20]
  model.optimizer.weight_decay: [0.0, 0.3, 1.0, 3.0]
