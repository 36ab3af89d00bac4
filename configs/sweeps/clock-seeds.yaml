# The clock on ten seeds that its recipe was not tuned on
config: clock
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
