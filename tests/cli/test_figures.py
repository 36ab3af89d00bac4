"""Figures that a run did not draw, drawn later."""

from pathlib import Path

import pytest
from runs import files, fit, refusal, summary

from gaugelab.cli.main import main
from gaugelab.cli.runs.parser import Parser
from gaugelab.cli.sweeps.plan import read_plan

AVERAGED = "--trainer.callbacks+=WeightAveraging"


def pictures(run_dir):
    return {path.name: path.read_bytes() for path in Path(run_dir, "figures").glob("*.png")}


@pytest.mark.figures
@pytest.mark.parametrize(
    ("config", "options", "count"),
    [
        ("ordinal", [AVERAGED], 3),
        pytest.param("jepa-mlp", ["--model.angles=learned"], 3, marks=pytest.mark.slow),
        pytest.param("grok-coefficient", ["--fisher.layers=true"], 4, marks=pytest.mark.slow),
    ],
)
def test_figures_drawn_later_are_those_of_the_end_of_training(config, options, count):
    expected = fit(config, *options, run_dir="drawn")
    found = fit(config, *options, "--figures=false")
    assert found | {"fit_seconds": 0} == expected | {"fit_seconds": 0}
    assert not Path("run/figures").exists()
    assert Path("run/config.yaml").read_text() == Path("drawn/config.yaml").read_text()

    before = files("run")
    main(["figures", "--run_dir=run"])
    assert len(pictures("drawn")) >= count
    assert pictures("run").keys() == pictures("drawn").keys()
    assert [n for n, png in pictures("run").items() if png != pictures("drawn")[n]] == []
    assert {path: x for path, x in files("run").items() if "figures" not in path.parts} == before


def test_figures_need_a_runs_folder():
    assert "no checkpoint in nowhere" in refusal(["figures", "--run_dir=nowhere"])
    fit("synthetic-relu", "--fisher=null", "--drift=null", steps=1)
    assert "--run_dir" in refusal(["figures", "--ckpt_path=run/checkpoints/last.ckpt"])
    assert summary("run")["step"] == 1


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", [], [True, False]),
        ("", ["--figures=true"], [True, True]),
        ("options: {figures: true}", [], [True, True]),
    ],
)
def test_a_sweep_draws_its_first_seed_unless_told_otherwise(text, options, expected):
    Path("sweep.yaml").write_text(f"config: ordinal\nseeds: [7, 3]\n{text}")
    jobs = read_plan("sweep.yaml", options).jobs
    assert [Parser("fit", job.args).config["figures"] for job in jobs] == expected
