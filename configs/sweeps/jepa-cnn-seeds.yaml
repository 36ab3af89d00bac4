# jepa-cnn on three fresh seeds; score each with `gaugelab test --run_dir`
config: jepa-cnn
seeds: [100, 101, 102]
