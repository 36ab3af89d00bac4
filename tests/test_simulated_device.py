"""Every config on a simulated accelerator, where tensors keep to their device and no step waits."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import simulated_runs
import torch
from runs import CONFIGS, fit, summary, weights
from twins import gauges_of, transformer

from gaugelab.cli import load_run

ORDINARY = 5  # the step after DDCKronMuon's early refreshes, and before the last
QUICK = ("clock",)
# An operation costs the simulator far more than the CPU.
SMALLER = {
    "lm": ["--model.transformer.width=48", "--model.transformer.depth=2"],
    "vit-imagenet100": ["--model.options={depth: 1, drop_path_rate: 0.1}"],
    "grok-coefficient": ["--llc=null"],  # which has its own test
}
NO_CALLBACKS = [f"--{slot}=null" for slot in ("drift", "fisher", "snapshots")]


@pytest.fixture(scope="module")
def simulated():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, simulated_runs.start) as process:

        def call(function, *args):
            place = Path.cwd(), dict(os.environ)
            return process.submit(simulated_runs.within, *place, function, *args).result()

        yield call


def ours(waits):
    """transformers looks at the positions, to see whether sequences are packed."""
    return [wait for wait in waits if "masking_utils.py" not in wait]


def cases():
    for config in CONFIGS:
        marks = [] if config in QUICK else [pytest.mark.slow]
        yield pytest.param(config, SMALLER.get(config, []), marks=marks, id=config)
    for config, *options in (
        ("grok-clip", "--model.optimizer=DDCMuon", "--trainer.gradient_clip_val=1"),
        ("grok-rope", "--model.optimizer=DDCShampoo", "--trainer.accumulate_grad_batches=2"),
        ("clock", "--model.optimizer=torch.optim.AdamW", "--fisher.density=true"),
        ("hf-lm", "--model.lora_rank=2"),
    ):
        yield pytest.param(config, options, marks=pytest.mark.slow, id=options[0])


@pytest.mark.parametrize(("config", "options"), list(cases()))
def test_fit_resume_and_evaluation_with_no_wait_in_an_ordinary_step(simulated, config, options):
    waits = simulated(simulated_runs.fit_resume_and_evaluate, config, options)
    assert ours(waits[ORDINARY]) == []
    assert summary("run")["step"] == 7
    assert Path("run/predictions.pt").exists()


@pytest.mark.slow
def test_the_learning_coefficient(simulated):
    options = [*NO_CALLBACKS, "--llc.steps=200", "--llc.chains=2", "--llc.localization=1000"]
    simulated(simulated_runs.fit, "synthetic-relu", options, 2)
    assert any(tag.startswith("llc/") for tag in summary("run"))


def test_the_simulator_computes_what_the_host_does_and_only_refreshes_wait(simulated):
    waits = simulated(simulated_runs.fit, "synthetic-relu", NO_CALLBACKS, 45)
    assert {step for step in range(2, 45) if waits[step]} <= {11, 21, 31, 41}
    fit("synthetic-relu", *NO_CALLBACKS, run_dir="host", steps=45)
    torch.testing.assert_close(weights("run"), weights("host"))


def test_a_logging_step_crosses_to_the_host_once(simulated):
    options = [*NO_CALLBACKS, "--spectrum=null", "--trainer.log_every_n_steps=5"]
    waits = simulated(simulated_runs.fit, "clock", options)
    assert len(waits[5]) == 1


def test_dict_batches_do_not_wait(simulated):
    assert simulated(simulated_runs.fit_dict_batches)[ORDINARY] == []


def test_a_loss_that_is_read_late_still_stops_the_run_at_its_step(simulated):
    os.environ["TROUBLE"] = "loss:3"
    options = [*NO_CALLBACKS, "--trainer.callbacks+=test_resume.Trouble"]
    with pytest.raises(RuntimeError, match="not finite at step 3"):
        simulated(simulated_runs.fit, "synthetic-relu", options, 100)


def test_planted_faults_are_found(simulated):
    planted = [*NO_CALLBACKS, "--trainer.callbacks+=simulated_runs.MixesDevices"]
    with pytest.raises(RuntimeError, match="on the same device"):
        simulated(simulated_runs.fit, "synthetic-relu", planted)
    planted[-1] = "--trainer.callbacks+=simulated_runs.ReadsTheLoss"
    (wait,) = simulated(simulated_runs.fit, "synthetic-relu", planted)[ORDINARY]
    assert "simulated_runs.py" in wait


def test_tf32_reaches_training_and_no_measurement(simulated):
    options = [*NO_CALLBACKS, "--tf32=true", "--trainer.callbacks+=simulated_runs.ExpectsTF32"]
    simulated(simulated_runs.fit, "synthetic-relu", options)
    assert load_run("run").curves["tf32"] == {0: 0, 6: 0}


@pytest.mark.slow
def test_the_library_needs_no_float64(simulated):
    gauges, (before, after) = simulated(simulated_runs.train_without_float64)
    assert gauges == len(gauges_of(transformer()))
    assert after < before - 0.01
