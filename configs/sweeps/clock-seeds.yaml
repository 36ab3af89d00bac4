# The clock on ten seeds that its recipe was not tuned on
config: clock
seeds: [200, 201, 202, 203, 204, 205, 206, 207, 208, 209]
