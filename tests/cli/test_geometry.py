"""The learning coefficient and the order scans in a run: they change nothing, on any ranks."""

import math
from pathlib import Path

import pytest
import torch
from runs import finish, fit, refusal, small, start, summary, weights

from gaugelab.cli import load_run

LLC = ["--llc.steps=200", "--llc.chains=3", "--llc.every=2", "--llc.batch_size=16"]
WATCHED = [*LLC, "--fisher.orders=true", "--fisher.canonical=true"]
UNWATCHED = ["--fisher=null", "--drift=null", "--spectrum=null"]


@pytest.mark.slow
@pytest.mark.figures
def test_a_watched_run_has_the_same_bits_and_two_more_figures():
    found = fit("clock", *WATCHED, steps=3)
    fit("clock", *UNWATCHED, run_dir="plain", steps=3)
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=0)
    assert found["fisher/scan_order/blocks.0.mlp.up"] == pytest.approx(2, abs=0.05)
    assert list(load_run("run").curves["llc/reading"]) == [0, 2, 3]
    for name in ("learning_coefficient", "order_scans"):
        assert Path(f"run/figures/{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_two_ranks_share_the_chains_and_train_as_they_would_without():
    options = ["--trainer.precision=64", "--llc.localization=1000"]
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp"]
    finish(start(*small("clock", *WATCHED, *options, *ddp, "--run_dir=many", steps=3)))
    finish(start(*small("clock", *UNWATCHED, options[0], *ddp, "--run_dir=plain", steps=3)))
    torch.testing.assert_close(weights("many"), weights("plain"), rtol=0, atol=0)
    one, many = fit("clock", *WATCHED, *options, steps=3), summary("many")
    tags = [tag for tag in one if tag.startswith(("llc/", "fisher/")) and one[tag] is not None]
    assert {"llc/reading", "llc/descent", "fisher/scan_order/blocks.0.mlp.up"} <= {*tags}
    assert {t: many[t] for t in tags} == pytest.approx({t: one[t] for t in tags}, 1e-4, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    ["ordinal", "pfe", "jepa-cnn", "lm-quick", "lm-llama", "hf-lm", "vit-quick", "synthetic-relu"],
)
def test_every_family_has_a_reading_and_an_order(config):
    options = ["--llc.steps=200", "--llc.chains=2", "--llc.every=100", "--llc.batch_size=4"]
    found = fit(config, *options, "--fisher.orders=true", "--fisher.layers=false", steps=1)
    assert 0 < found["llc/reading"] < math.inf
    assert any(order for tag, order in found.items() if tag.startswith("fisher/scan_order/"))


@pytest.mark.slow
def test_a_resumed_run_keeps_the_figures_history():
    options = [*LLC, "--fisher=null", "--model.schedule=null"]
    fit("clock", *options, steps=2)
    fit("clock", *options, steps=3)
    saved = torch.load("run/checkpoints/last.ckpt", weights_only=True)["callbacks"]
    curves = saved["LearningCoefficient"]["curves"]
    assert list(curves["llc/reading"]) == [0, 2, 3]
    assert curves["val/loss"] == pytest.approx(load_run("run").curves["val/loss"])


def test_a_misspelt_module_is_refused_before_the_run_starts():
    message = refusal(small("clock", "--llc.modules=[blocks.0.mpl]", "--run_dir=run"))
    assert "Did you mean blocks.0.mlp?" in message
    assert not Path("run").exists()
