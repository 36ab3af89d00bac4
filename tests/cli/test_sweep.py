import csv
from pathlib import Path

import pytest
from runs import finish, fit, small, start

from gaugelab import configs
from gaugelab.cli import RunError
from gaugelab.cli.parser import Parser
from gaugelab.cli.plan import read_plan


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_sweep_survives_a_failed_run_and_repeats_no_finished_one():
    Path("sweep.yaml").write_text(
        "config: synthetic-relu\nseeds: [3]\ngrid: {model.width: [8, 0]}\n"
        "variants: {'=1+1': {}, ../plain: {model.gauges: []}}\n"
    )
    command = ["sweep", "sweep.yaml", "--out", "out", *small("synthetic-relu")[3:]]
    out, errors = finish(start(*command), code=1)
    assert out.count("FAILED: gaugelab: width must be positive") == 2
    assert "2 of 4 runs failed" in errors

    results = rows("out/results.csv")
    assert [row["variant"] for row in results] == ["'=1+1"] * 2 + ["../plain"] * 2
    assert [row["status"] for row in results] == ["finished", "failed"] * 2
    assert all(Path("out", row["run"]).resolve().parent == Path("out").resolve() for row in results)
    alone = fit("synthetic-relu", "--model.width=8", "--seed_everything=3")
    assert float(results[0]["val/loss"]) == pytest.approx(alone["val/loss"])
    points = [row for row in rows("out/curves.csv") if row["tag"] == "val/loss"]
    assert [row["step"] for row in points] == ["3", "6"] * 2

    finish(start(*command), code=1)
    assert rows("out/results.csv") == results  # `fit_seconds` would differ


@pytest.mark.parametrize("name", configs.descriptions(configs.SWEEPS))
def test_shipped_sweeps_name_real_options(name):
    jobs = read_plan(name, [])
    for job in {job.labels.get("variant"): job for job in jobs}.values():
        assert Parser("fit", job.args).config["seed_everything"] == int(job.labels["seed"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("config: clock\nseed: [1]", "'seed' is not one of"),
        ("config: clock\nseeds: 3", "list of integers"),
        ("config: clock\nseeds: [1, 1]", "twice"),
        ("config: clock\ngrid: {a: 1}", "list of values"),
        ("seeds: [1]", "`config`"),
        (f"config: clock\nseeds: {[*range(200)]}\ngrid: {{a: {[*range(200)]}}}", "40,000 runs"),
    ],
)
def test_a_bad_sweep_file(text, cause):
    Path("sweep.yaml").write_text(text)
    with pytest.raises(RunError, match=cause):
        read_plan("sweep.yaml", [])
