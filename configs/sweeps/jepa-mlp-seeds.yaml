# jepa-mlp on three fresh seeds; score each with `gaugelab test --run_dir`
config: jepa-mlp
seeds: [100, 101, 102]
