"""A sweep that refines its grid: on known landscapes, and through the command."""

import json
import math
import random
from itertools import product
from pathlib import Path

import pytest
from runs import finish, small, start

from gaugelab.cli import RunError
from gaugelab.cli.main import main
from gaugelab.cli.sweeps.axes import Axis
from gaugelab.cli.sweeps.plan import read_plan
from gaugelab.cli.sweeps.search import Refinement, refined


def search(grid, loss, **settings):
    """Every point that is tried, the best one first."""
    tried = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]

    def rank(point):
        assert point in tried, "the search read a result before it had asked for that run"
        return 0, loss(**point)

    for points in refined(grid, Refinement(**settings), rank):
        assert not [point for point in points if point in tried]
        tried += points
    return sorted(tried, key=rank)


@pytest.mark.parametrize(
    ("option", "values", "position", "expected"),
    [
        ("a.lr", [0.02, 0.01], -2, 0.0025),
        ("a.lr", [0.01, 0.02], 0.5, 0.0141),
        ("a.lr", [0.01, 0.02, 0.06], 3, 0.18),
        ("a.momentum", [0.5, 0.9], 2, 0.9878),  # odds of 1, 9 and 81
        ("a.momentum", [0.5, 0.9], -1, 0.1),
        ("a.betas", [[0.5, 0.95], [0.9, 0.95]], 0.5, [0.75, 0.95]),
        ("a.decay", [0.0, 0.1, 0.2], 0.5, None),
        ("a.decay", [0.0, 0.1, 0.2], -1, None),
    ],
)
def test_an_axis_continues_the_spacing_of_its_grid(option, values, position, expected):
    assert Axis.of(option, values).at(position) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_minimum_far_outside_the_grid_is_found_to_half_the_last_spacing(seed):
    rng = random.Random(seed)
    best = {"lr": 2 ** rng.uniform(-14, 0), "decay": 2 ** rng.uniform(-6, 3)}

    def loss(size, **point):
        return size + sum(math.log2(point[name] / best[name]) ** 2 for name in best)

    grid = {"lr": [0.01, 0.02], "size": [8, 4], "decay": [0.2, 0.1]}
    found = search(grid, loss, halvings=2)
    assert all(abs(math.log2(found[0][name] / best[name])) < 1 / 8 + 0.01 for name in best)
    assert {point["size"] for point in found} == {4, 8}  # whole numbers are not refined
    assert found[0]["size"] == 4


def test_a_ridge_is_followed_only_along_the_diagonals():
    def loss(lr, decay):  # as when the product of rate and decay is what matters most
        return 10 * math.log2(lr * decay) ** 2 + 0.1 * math.log2(lr / 16) ** 2

    grid = {"lr": [0.5, 1.0], "decay": [0.5, 1.0]}
    assert search(grid, loss)[0] == {"lr": 16, "decay": 0.0625}
    assert search(grid, loss, diagonals=False)[0] == {"lr": 1, "decay": 1}


def test_a_search_halves_only_the_named_options_and_stops_at_its_limit():
    def bowl(lr, decay):
        return math.log2(lr / 1.3) ** 2 + math.log2(decay / 1.3) ** 2

    grid = {"lr": [1.0, 2.0], "decay": [1.0, 2.0]}
    assert search(grid, bowl, halvings={"lr": 1})[0] == {"lr": 1.41, "decay": 1.0}
    assert len(search(grid, lambda lr, decay: lr, max_settings=9)) == 9


def test_a_decay_that_is_best_at_zero_is_followed_only_while_it_pays():
    found = search({"decay": [0.1, 1.0]}, lambda decay: 1 + decay, halvings=0)
    assert found[0] == {"decay": 1e-5}


def test_a_variant_has_a_grid_of_its_own():
    Path("sweep.yaml").write_text(
        "config: clock\ngrid: {a: [1, 2], b: [3]}\nvariants: {x: {}, y: {grid: {b: [4], c: [5]}}}"
    )
    names = [job.name.removesuffix(",seed=0") for job in read_plan("sweep.yaml", []).jobs]
    assert names == ["x,a=1,b=3", "x,a=2,b=3", "y,a=1,b=4,c=5", "y,a=2,b=4,c=5"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("grid: {a: [1, 2]}\nrefine: true", "needs a grid with two or more"),
        ("grid: {a: [0.1]}\nrefine: true", "needs a grid with two or more"),
        ("grid: {a: [0.1, 0.2]}\nrefine: 2", "must be true"),
        ("grid: {a: [0.1, 0.2]}\nrefine: {halving: 1}", "some of by, better, halvings"),
        ("grid: {a: [0.1, 0.2]}\nrefine: {halvings: -1}", "from 0 to 4"),
        ("grid: {a: [0.1, 0.2]}\nrefine: {halvings: {b: 1}}", "can halve only a"),
        ("grid: {a: [0.1, 0.2]}\nrefine: {better: less}", "higher or lower"),
        ("grid: {a: [0.1, 0.2]}\nrefine: {max_settings: 20000}", "20,000 runs"),
        ("variants: {x: {grid: {a: 1}}}", "list of values"),
    ],
)
def test_a_bad_refinement(text, cause):
    Path("sweep.yaml").write_text(f"config: clock\n{text}")
    with pytest.raises(RunError, match=cause):
        read_plan("sweep.yaml", [])


@pytest.mark.slow
def test_the_command_leaves_the_edge_of_its_grid_and_repeats_nothing(capsys):
    plan = "config: synthetic-relu\ngrid: {model.optimizer.lr: [0.001, 0.01]}\n"
    options = [*small("synthetic-relu")[3:], "--fisher=null", "--drift=null", "--snapshots=null"]
    command = ["sweep", "sweep.yaml", "--out=out", "--jobs=1", *options]
    Path("sweep.yaml").write_text(plan)
    finish(start(*command))
    main(["report", "out"])
    assert "lr=0.01, is on the edge of its grid" in capsys.readouterr().out

    Path("sweep.yaml").write_text(f"{plan}refine: true")
    out, _ = finish(start(*command))
    losses = {
        float(path.parent.name.split(",")[0].removeprefix("lr=")): json.loads(path.read_text())
        for path in Path("out").glob("*/summary.json")
    }
    best = min(losses, key=lambda rate: losses[rate]["val/loss"])
    assert best > 0.01
    for side in (10**0.5, 10**-0.5):
        assert best * side in [pytest.approx(rate, rel=0.01) for rate in losses]
    assert f"lr={best}: val/loss" in out
    assert "edge" not in out

    table = Path("out/results.csv").read_text()
    assert len(table.splitlines()) == 1 + len(losses)
    finish(start(*command))
    assert Path("out/results.csv").read_text() == table  # `fit_seconds` would differ
