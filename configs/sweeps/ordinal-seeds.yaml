# Transitive inference with 10, 15 and 20 items, on ten fresh seeds each
config: ordinal
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
grid:
  data.num_items: [10, 15, 20]
