import csv
from pathlib import Path

import pytest
from runs import finish, fit, small, start
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.api_pb2 import ListSessionGroupsRequest, Status
from tensorboard.plugins.hparams.backend_context import Context
from tensorboard.plugins.hparams.list_session_groups import Handler

from gaugelab import configs
from gaugelab.cli import RunError
from gaugelab.cli.parser import Parser
from gaugelab.cli.plan import read_plan


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def hyperparameter_table(folder):
    """Each row's settings and `val/loss`, from the code behind TensorBoard's own page."""
    runs = EventMultiplexer().AddRunsFromDirectory(folder).Reload()
    backend = Context(TBContext(data_provider=MultiplexerDataProvider(runs, folder)))
    request = ListSessionGroupsRequest(allowed_statuses=Status.values(), slice_size=99)
    table = {}
    for group in Handler(RequestContext(), backend, "", request).run().session_groups:
        settings = {k: v.string_value or v.number_value for k, v in group.hparams.items()}
        (loss,) = (m.value for m in group.metric_values if m.name.tag == "val/loss")
        table[group.name] = settings, loss
    return table


def test_a_sweep_survives_a_failed_run_and_repeats_no_finished_one():
    Path("sweep.yaml").write_text(
        "config: synthetic-relu\nseeds: [3]\ngrid: {model.width: [8, 0]}\n"
        "variants: {'=1+1': {}, ../plain: {model.gauges: []}}\n"
    )
    command = ["sweep", "sweep.yaml", "--out", "out", *small("synthetic-relu")[3:]]
    out, errors = finish(start(*command), code=1)
    assert out.count("FAILED: width must be positive") == 2
    assert "2 of 4 runs failed" in errors

    results = rows("out/results.csv")
    assert [row["variant"] for row in results] == ["'=1+1"] * 2 + ["../plain"] * 2
    assert [row["status"] for row in results] == ["finished", "failed"] * 2
    assert all(Path("out", row["run"]).resolve().parent == Path("out").resolve() for row in results)
    alone = fit("synthetic-relu", "--model.width=8", "--seed_everything=3")
    assert float(results[0]["val/loss"]) == pytest.approx(alone["val/loss"])
    points = [row for row in rows("out/curves.csv") if row["tag"] == "val/loss"]
    assert [row["step"] for row in points] == ["3", "6"] * 2

    table = hyperparameter_table("out")
    assert len(table) == 2
    shown = {"variant": "=1+1", "model.width": 8, "seed": 3}
    assert table["=1+1,width=8,seed=3"] == (shown, pytest.approx(alone["val/loss"]))

    finish(start(*command), code=1)
    assert rows("out/results.csv") == results  # `fit_seconds` would differ


@pytest.mark.parametrize("name", configs.descriptions(configs.SWEEPS))
def test_shipped_sweeps_name_real_options(name):
    jobs = read_plan(name, [])
    for job in {job.labels.get("variant"): job for job in jobs}.values():
        assert Parser("fit", job.args).config["seed_everything"] == int(job.labels["seed"])


def test_the_grid_overlays_a_variant_which_overlays_the_options():
    Path("sweep.yaml").write_text(
        "config: clock\noptions: {data.modulus: 5, data.split_seed: 5, data.batch_size: 5}\n"
        "variants: {a: {data.modulus: 7, data.split_seed: 7, model.optimizer.tolerance: .inf}}\n"
        "grid: {data.modulus: [11], model.optimizer.lr: [1e-5]}\n"
    )
    (job,) = read_plan("sweep.yaml", [])
    config = Parser("fit", job.args).config
    data, optimizer = config["data.init_args"], config["model.init_args.optimizer.init_args"]
    assert (data.modulus, data.split_seed, data.batch_size) == (11, 7, 5)
    assert (optimizer.lr, optimizer.tolerance) == (1e-5, float("inf"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("config: clock\nseed: [1]", "'seed' is not one of"),
        ("config: clock\nseeds: 3", "list of integers"),
        ("config: clock\nseeds: [1, 1]", "twice"),
        ("config: clock\ngrid: {a: 1}", "list of values"),
        ("seeds: [1]", "`config`"),
        ("config: clok", "Did you mean clock"),
        ("config: clock\noptions: [a]", "one value"),
        (f"config: clock\nseeds: {[*range(200)]}\ngrid: {{a: {[*range(200)]}}}", "40,000 runs"),
    ],
)
def test_a_bad_sweep_file(text, cause):
    Path("sweep.yaml").write_text(text)
    with pytest.raises(RunError, match=cause):
        read_plan("sweep.yaml", [])
