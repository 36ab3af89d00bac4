# The ordinal paper's transient on five fresh seeds
config: ordinal-transient
seeds: [100, 101, 102, 103, 104]
