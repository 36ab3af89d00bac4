import csv
import json
import random
import signal
import time
from pathlib import Path

import pytest
from marks import quick_only
from runs import files, finish, fit, refusal, small, start
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.api_pb2 import ListSessionGroupsRequest, Status
from tensorboard.plugins.hparams.backend_context import Context
from tensorboard.plugins.hparams.list_session_groups import Handler

from gaugelab import configs
from gaugelab.cli import RunError, load_run
from gaugelab.cli.main import main
from gaugelab.cli.runs.identity import Identity
from gaugelab.cli.runs.parser import Parser
from gaugelab.cli.sweeps.checks import check_labels
from gaugelab.cli.sweeps.index import read_runs, write_index
from gaugelab.cli.sweeps.plan import Job, read_plan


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


@pytest.mark.slow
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
def test_a_shipped_sweeps_last_run_has_real_options(name):
    job = read_plan(name, []).jobs[-1]
    assert Parser("fit", job.args).config["seed_everything"] == int(job.labels["seed"])


@pytest.mark.slow
@pytest.mark.parametrize("name", configs.descriptions(configs.SWEEPS))
def test_a_shipped_sweeps_variants_have_true_labels(name):
    jobs = read_plan(name, []).jobs
    check_labels(list({job.labels.get("variant"): job for job in jobs}.values()))


def test_the_grid_overlays_a_variant_which_overlays_the_options():
    Path("sweep.yaml").write_text(
        "config: clock\noptions: {data.modulus: 5, data.split_seed: 5, data.batch_size: 5}\n"
        "variants: {a: {data.modulus: 7, data.split_seed: 7, model.optimizer.tolerance: .inf}}\n"
        "grid: {data.modulus: [11], model.optimizer.lr: [1e-5]}\n"
    )
    (job,) = read_plan("sweep.yaml", []).jobs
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
        ("config: clock\ngrid: {seed_everything: [1, 2]}", "under `seeds`"),
        ("config: clock\nvariants: {a: {seed_everything: 1}}", "under `seeds`"),
        ("config: clock\nseeds: [1]\nseeds: [2]", "on line 2 and on line 3"),
        ("config: clock\nvariants:\n  a: &a {x: 1}\n  b: {<<: *a, y: 1, y: 2}", "'y' is on line 4"),
        ("config: clock\noptions: {data.modulus: 5, data: {init_args: {modulus: 7}}}", "twice"),
        (f"config: clock\nseeds: {[*range(200)]}\ngrid: {{a: {[*range(200)]}}}", "40,000 runs"),
    ],
)
def test_a_bad_sweep_file(text, cause):
    Path("sweep.yaml").write_text(text)
    with pytest.raises(RunError, match=cause):
        read_plan("sweep.yaml", [])


def test_names_and_numbers_are_read_as_typed():
    Path("sweep.yaml").write_text(
        "config: clock\nseeds: [010]\nvariants: {on: {}, off: {}, no: {}}"
    )
    names = [job.name for job in read_plan("sweep.yaml", []).jobs]
    assert names == ["on,seed=10", "off,seed=10", "no,seed=10"]


# Each option's path in a config file, and two or more values that differ from `clock`'s own.
OPTIONS = {
    "trainer.max_steps": [77, 78, 79],
    "trainer.log_every_n_steps": [3, 4, 6],
    "data.init_args.modulus": [5, 7, 11],
    "data.init_args.split_seed": [1, 2, 3],
    "model.init_args.transformer.depth": [2, 3, 4],
    "model.init_args.transformer.norm": ["rms", "layer"],
    "model.init_args.optimizer.init_args.lr": [0.02, 1e-5, 0.3],
    "model.init_args.optimizer.init_args.weight_decay": [0.0, 0.25, 3.0],
    "model.init_args.optimizer.class_path": ["gaugelab.optim.DDCMuon", "torch.optim.AdamW"],
    "fisher.init_args.top_k": [1, 2, 4],
    "fisher.init_args.probe_size": [8, 9, 10],
}


def dotted(path):
    return path.replace(".init_args", "").replace(".class_path", "")


def spelled(rng, values):
    """Options under dotted keys, nested ones, or a mixture."""
    depth, layer = rng.choice([1, 2, 9]), {}
    for path, value in values.items():
        parts = path.split(".")
        cut = next((i for i in range(depth, len(parts)) if parts[i - 1] != "init_args"), len(parts))
        inner = layer
        *outer, last = [dotted(".".join(parts[:cut])), *parts[cut:]]
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[last] = value
    return layer


@pytest.mark.parametrize("seed", quick_only([0], range(10)))
def test_every_run_of_a_random_sweep_has_the_settings_that_its_labels_say(seed):
    rng = random.Random(seed)

    def some(count):
        return {path: rng.choice(OPTIONS[path]) for path in rng.sample(list(OPTIONS), count)}

    common, variants = some(5), {"a": some(4), "b": some(4)}
    grid = {dotted(path): OPTIONS[path][:2] for path in some(2)}
    plan = {"config": "clock", "seeds": [4], "options": spelled(rng, common), "grid": grid}
    plan["variants"] = {name: spelled(rng, values) for name, values in variants.items()}
    Path("sweep.yaml").write_text(json.dumps(plan))
    jobs, cli = read_plan("sweep.yaml", []).jobs, Parser("fit", ["-c", "clock"])
    assert len(jobs) == 8
    for job in jobs:
        found = Identity(cli.resolve(job.args)).options
        expected = Identity(cli.settings).options
        expected |= {dotted(k): v for k, v in (common | variants[job.labels["variant"]]).items()}
        for key, values in grid.items():
            (expected[key],) = (
                v
                for v in values
                if job.labels[key] in (str(v), f"{v:.1e}" if isinstance(v, float) else "")
            )
        assert {key: found[key] for key in map(dotted, OPTIONS)} == {
            key: expected[key] for key in map(dotted, OPTIONS)
        }


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("grid: {data.modulus: [5, 7]}", ["--data.modulus=7"], "data.modulus=5 is overlaid"),
        ("grid: {data.modulus: [5]}", ["--data.init_args.modulus", "7"], "is overlaid"),
        ("grid: {fisher.top_k: [1, 2]}", ["--fisher=null"], "is overlaid"),
        ("grid: {fisher.top_k: [1], fisher: [null]}", [], "fisher.top_k=1 is overlaid"),
        ("grid: {model.optimizer.lr: [0.1, 1e-1, 0.2]}", [], "twice"),
        ("grid: {model.optimizer: [DDCAdam, gaugelab.optim.DDCAdam]}", [], "the same run"),
        ("variants: {a: {model.gauges: []}, b: {}}", ["--model.gauges=[]"], "the same run"),
        ("seeds: [0, 1]", ["--seed_everything=0"], "under `seeds`"),
        ("grid: {data.modlus: [5]}", [], "modlus"),
        (
            "grid: {model.optimizer.lr: [1, 2]}",
            ["--trainer.callbacks+=LearningRateFinder"],
            "would replace",
        ),
    ],
)
def test_labels_that_would_be_false_are_refused_before_anything_is_written(text, options, cause):
    Path("sweep.yaml").write_text(f"config: clock\n{text}")
    assert cause in refusal(["sweep", "sweep.yaml", "--out=out", *options])
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_refused_rerun_changes_no_file():
    options = [*small("lm-quick", steps=3)[3:], "--fisher=null", "--drift=null"]
    command = ["sweep", "sweep.yaml", "--out=out", *options]
    Path("sweep.yaml").write_text("config: lm-quick\nseeds: [0]")
    finish(start(*command))
    before = files("out")
    Path("sweep.yaml").write_text("config: lm-quick\nseeds: [0, 1]")
    Path("other.txt").write_text(Path("text.txt").read_text().replace("is", "IS"))
    assert "not the data" in refusal([*command, "--data.path=other.txt"])
    assert "model.optimizer.lr was" in refusal([*command, "--model.optimizer.lr=1"])
    assert files("out") == before


@pytest.mark.parametrize("name", ["results.csv", "sweep.json"])
def test_a_sweep_overwrites_no_file_of_the_users(name):
    Path("out").mkdir()
    Path("out", name).write_text('{"mine": 1}')
    assert name in refusal(["sweep", "clock-seeds", "--out=out"])
    assert files("out") == {Path("out", name): b'{"mine": 1}'}


def test_labels_are_read_from_the_runs_and_unlike_runs_are_not_pooled():
    def labels(*runs):
        jobs = [
            Job({"model.optimizer.lr": rate, "seed": str(n)}, [])
            for n, (rate, _) in enumerate(runs)
        ]
        out = Path(f"out{len(list(Path().glob('out*')))}")
        for seed, (job, (_, options)) in enumerate(zip(jobs, runs, strict=True)):
            options = ["--model.optimizer.lr=0.02", f"--seed_everything={seed}", *options]
            fit("lm-quick", *options, "--fisher=null", run_dir=out / job.name, steps=1)
        write_index(out, jobs, [])
        return [list(run.labels.values()) for run in read_runs(out)]

    assert labels(("2e-2", []), ("0.5", [])) == [["2e-2", "0"], ["0.02", "1"]]
    longer = labels(("0.02", []), ("0.02", ["--trainer.max_steps=2"]))
    assert longer == [["0.02", "1", "0"], ["0.02", "2", "1"]]
    Path("other.txt").write_text(Path("text.txt").read_text().replace("is", "IS"))
    first, second = labels(("0.02", []), ("0.02", ["--data.path=other.txt"]))
    assert len(first) == 3
    assert first[1] != second[1]


@pytest.mark.slow
def test_seeds_that_draw_their_own_data_are_pooled(capsys):
    jobs = [Job({"seed": seed}, []) for seed in "01"]
    for job, seed in zip(jobs, "01", strict=True):
        fit("ordinal", f"--seed_everything={seed}", "--fisher=null", run_dir=f"out/{job.name}")
    write_index(Path("out"), jobs, [])
    main(["report", "out"])
    assert "all seeds: val/loss" in capsys.readouterr().out


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_a_signal_to_a_sweep_saves_and_stops_its_runs(number, code):
    Path("sweep.yaml").write_text("config: synthetic-relu\nseeds: [0, 1]")
    options = [*small("synthetic-relu", steps=10**6)[3:], "--fisher=null", "--jobs=1"]
    process = start("sweep", "sweep.yaml", "--out=out", *options)
    try:
        while not Path("out/seed=0/snapshots/step-0000010.pt").exists():
            assert process.poll() is None
            time.sleep(0.05)
    finally:
        process.send_signal(number)
    finish(process, code)  # the fork server holds its pipes until the runs have ended
    assert load_run("out/seed=0").step >= 10
    assert "stopped  at step" in Path("out/logs/seed=0.log").read_text()
    assert not Path("out/seed=1").exists()
