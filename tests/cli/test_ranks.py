"""Several ranks on the CPU compute what one does."""

import signal

import pytest
import torch
from runs import CONFIGS, finish, fit, small, start, summary, weights

from gaugelab.cli import load_run

QUICK = {("clock", 2), ("jepa-mlp", 2), ("ordinal", 3)}
BATCH_NORM = ("jepa-cnn", "jepa-resnet")  # its statistics are each rank's own


def ddp(ranks):
    return [f"--trainer.devices={ranks}", "--trainer.strategy=ddp"]


@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        pytest.param(config, ranks, marks=[] if (config, ranks) in QUICK else [pytest.mark.slow])
        for config, ranks in [*((config, 2) for config in CONFIGS), ("ordinal", 3)]
    ],
)
def test_ranks_that_share_uneven_batches_equal_one(config, ranks):
    options = ["--trainer.precision=64", "--run_dir=many"]
    _, errors = finish(start(*small(config, *options, *ddp(ranks), steps=3)))
    assert errors == ""
    one, many = fit(config, *options[:1], steps=3), summary("many")
    assert one.keys() == many.keys()
    if config not in BATCH_NORM:
        torch.testing.assert_close(weights("many"), weights("run"), rtol=0, atol=1e-9)
        assert many | {"fit_seconds": 0} == pytest.approx(
            one | {"fit_seconds": 0}, rel=1e-5, abs=1e-9
        )


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_stops_all_ranks_at_one_saved_step(ranks, number):
    options = ["--fisher=null", "--spectrum=null", "--model.schedule=null", "--run_dir=run"]
    process = start(*small("clock", *options, *ddp(ranks) * (ranks > 1), steps=1000))
    next(line for line in process.stdout if line.split()[0] == "step")
    process.send_signal(number)
    out, errors = finish(process, code=128 + number)
    assert "Traceback" not in errors
    assert f"at step {load_run('run').step}. Resume with --run_dir=run" in out
