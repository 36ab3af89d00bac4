"""Reports of sweeps whose results are planted, read back with an HTML parser."""

import base64
import json
import math
import os
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import scipy.stats
import torch
from runs import fit, refusal
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

from gaugelab.callbacks import figures
from gaugelab.callbacks.figures import spread_over_seeds
from gaugelab.cli import RunWarning, load_run
from gaugelab.cli.main import main
from gaugelab.cli.runs.events import RunLogger
from gaugelab.cli.sweeps.index import write_index
from gaugelab.cli.sweeps.plan import Job
from gaugelab.cli.sweeps.statistics import estimate, wilson
from gaugelab.lightning_modules import Regression

HOSTILE = '<script>alert(1)</script>"&$\\frac$'


class Page(HTMLParser):
    """The elements of a report, and the text of its tables' cells by the table's id."""

    def __init__(self, folder):
        super().__init__()
        self.elements, self.tables, self._rows, self._cell = [], {}, [], []
        self.feed(Path(folder, "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "table":
            self._rows = self.tables.setdefault(dict(attrs).get("id"), [])
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell = []

    def handle_data(self, data):
        self._cell.append(data)

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._rows[-1].append(" ".join(" ".join(self._cell).split()))

    def images(self):
        return {attrs["alt"]: attrs["src"] for tag, attrs in self.elements if tag == "img"}


def plant(results, failed=()):
    """A sweep's folder. `results[variant, rate]` lists each seed's final values."""
    jobs = []
    for (variant, rate), seeds in results.items():
        for seed, values in enumerate(seeds):
            jobs.append(Job({"variant": variant, "a.lr": rate, "seed": str(seed)}, []))
            logger = RunLogger(folder := Path("out", jobs[-1].name), 0)
            for step in (1, 2):
                logger.log_metrics({"val/loss": values["val/loss"] / step}, step)
            logger.finalize("success")
            (folder / "summary.json").write_text(
                json.dumps({"format": 1, "finished": True, "step": 2} | values)
            )
    write_index(Path("out"), jobs, [jobs[index].name for index in failed])
    for index in failed:
        Path("out", jobs[index].name, "summary.json").unlink()


def losses(*values):
    return [{"val/loss": value} for value in values]


@pytest.mark.parametrize("count", [2, 3, 11, 200])
def test_the_intervals_are_students_and_wilsons(count):
    values = torch.randn(count).tolist()
    found, interval = estimate(values), scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(interval)
    assert wilson(0, count) == pytest.approx((0, 1.959964**2 / (count + 1.959964**2)))


def test_means_counts_and_paired_differences_of_each_variants_best():
    grokked = [{"val/loss": 2.0, "grok/step": 100}, *losses(3.0, 4.5)]
    results = {("a", "1"): losses(5, 6, 7), ("a", "2"): losses(1, 2, 3), (HOSTILE, "1"): grokked}
    plant(results | {(HOSTILE, "2"): losses(0.1, 0.1, 0.1)}, failed=[-1])
    main(["report", "out", "--success", "val/loss <= 2"])
    page = Page("out")
    _, _, best, hostile, broken = page.tables["results"]
    assert best == ["a", "2", "3 of 3", "2 of 3 21% to 94%", "2 ± 2.5 2 (1 to 3)", "none"]
    assert (hostile[0], hostile[-1]) == (HOSTILE, "100 in 1 of 3 runs")
    assert broken[2] == "2 of 3"  # and so it is not the best, whatever its mean
    assert page.tables["differences"][1][:2] == [f"{HOSTILE}, lr=1", "1.167 ± 0.72 1 (1 to 1.5)"]

    assert "script" not in {tag for tag, _ in page.elements}
    (source,) = page.images().values()
    assert ElementTree.fromstring(base64.b64decode(source.partition(",")[2])).tag.endswith("svg")


@pytest.mark.parametrize(
    ("tag", "options", "best"),
    [
        ("ordinal/rank_correlation", [], "2"),
        ("spectrum/gini_multiplicative", [], "2"),
        ("val/top5_accuracy", [], "2"),
        ("grok/step", [], "1"),
        ("val/gap", [], "1"),
        ("mine/score", ["--better=higher"], "2"),
        ("val/accuracy", ["--better=lower"], "1"),
    ],
)
def test_the_best_setting_is_chosen_the_way_that_its_tag_declares(tag, options, best, capsys):
    plant({("a", rate): [{"val/loss": 1.0, tag: float(rate)}] for rate in "12"})
    main(["report", "out", f"--by={tag}", *options])
    assert f"a, lr={best}: {tag}" in capsys.readouterr().out


def test_a_tag_that_declares_no_better_way_is_not_guessed_at():
    plant({("a", rate): [{"val/loss": 1.0, "mine/score": float(rate)}] for rate in "12"})
    assert "--better=higher or" in refusal(["report", "out", "--by=mine/score"])


class Scored(Regression):
    headlines = (("mine", "a score of {val/score:.1f}"),)
    better = {"val/score": "higher"}  # noqa: RUF012

    def derived_metrics(self, means):
        return {"val/score": self.network[0].out_features}


def test_a_users_module_declares_its_own_headline_column_and_better_way(capsys):
    jobs = [Job({"model.width": width, "seed": "0"}, []) for width in "48"]
    for job, width in zip(jobs, "48", strict=True):
        options = ["--model=test_report.Scored", f"--model.width={width}", "--fisher=null"]
        fit("synthetic-relu", *options, run_dir=f"out/{job.name}")
    assert "mine  a score of 8.0" in capsys.readouterr().out
    write_index(Path("out"), jobs, [])
    main(["report", "out"])
    assert "val/score" in Page("out").tables["results"][0]
    main(["report", "out", "--by=val/score"])
    assert "width=8: val/score 8" in capsys.readouterr().out


@pytest.mark.parametrize("between_events", [False, True])
def test_a_truncated_event_file_is_reported(between_events, capsys):
    fit("synthetic-relu", "--fisher=null", "--drift=null")
    (path,) = Path("run").glob("events.*")
    lengths = [len(record) + 16 for record in RawEventFileLoader(str(path)).Load()]
    os.truncate(path, sum(lengths[:9]) + 5 * (not between_events))
    with pytest.warns(RunWarning, match="lack steps"):
        assert len(load_run("run").curves["train/loss"]) < 6
    main(["report", "run"])
    assert "lack steps" in capsys.readouterr().out
    assert "lack steps" in Path("run/report.html").read_text("utf-8")


def test_of_many_variants_the_first_is_drawn_however_badly_it_does():
    plant({(f"v{n}", "1"): losses(10.0 - n) for n in range(10)})
    main(["report", "out"])
    assert Page("out").tables["settings"][0][1:] == [f"v{n}, lr=1" for n in range(8)]


def test_the_figures_are_those_of_the_first_seed_that_has_any():
    plant({("a", "1"): [{"val/loss": 1.0}] * 3})
    for seed in (1, 2):
        (folder := Path(f"out/a,lr=1,seed={seed}/figures")).mkdir()
        (folder / f"of-{seed}.png").write_bytes(b"")
    main(["report", "out"])
    assert [name for name in Page("out").images() if name.startswith("of-")] == ["of-1"]


@pytest.mark.figures
def test_one_run_with_its_settings_and_figures_and_nothing_to_fetch():
    found = fit("synthetic-relu", "--fisher=null", "--drift=null")
    main(["report", "run"])
    page = Page("run")
    assert float(page.tables["results"][1][2]) == pytest.approx(found["val/loss"], rel=1e-3)
    assert ["model.optimizer.lr", "0.03"] in page.tables["settings"]
    figure = base64.b64decode(page.images()["curves"].partition(",")[2])
    assert figure == Path("run/figures/curves.png").read_bytes()
    links = [attrs[key] for _, attrs in page.elements for key in ("src", "href") if key in attrs]
    assert len(links) > 3
    assert all(link.startswith("data:") for link in links)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["nowhere"], "neither a run nor a sweep"),
        (["out", "--by=val/los"], "Did you mean val/loss?"),
        (["out", "--success=val/loss"], "must look like"),
    ],
)
def test_a_mistake(options, cause):
    plant({("a", "1"): losses(1.0)})
    with pytest.raises(SystemExit, match=re.escape(cause)):
        main(["report", *options])


def test_the_median_stops_where_a_seed_does():
    seeds = [{1: 1.0, 2: 2.0}, {1: 2.0, 2: 9.0, 3: 4.0}, {1: 6.0, 2: 3.0, 3: math.nan}]
    median, *singles = spread_over_seeds({"a": seeds}, "x").axes[0].lines
    assert median.get_xydata().tolist() == [[1, 2], [2, 3]]
    assert singles[1].get_xydata().tolist() == [[2, 9], [3, 4]]


def test_a_best_setting_on_an_edge_is_flagged_and_each_variants_profile_is_drawn(
    capsys, monkeypatch
):
    drawn, draw = [], figures.search_profile
    monkeypatch.setattr(figures, "search_profile", lambda *a: drawn.append(a) or draw(*a))
    curves = {"inside": (3, 1, 2), "high": (3, 2, 1), "low": (1, 2, 3), "flat": (1, 1.0001, 3)}
    plant(
        {
            (variant, rate): losses(loss)
            for variant, values in curves.items()
            for rate, loss in zip(("0.01", "0.1", "1.0"), values, strict=True)
        }
        | {("zero", "0.0"): losses(1), ("zero", "0.1"): losses(2), ("zero", "1.0"): losses(3)}
    )
    main(["report", "out"])
    for text in (capsys.readouterr().out, Path("out/report.html").read_text("utf-8")):
        flagged = re.findall(r"best setting, (.*?), is on the edge of its grid in a\.lr", text)
        assert flagged == ["high, lr=1.0", "low, lr=0.01"]
    assert "val/loss against a.lr" in Page("out").images()
    ((lines, _, _),) = drawn
    assert list(lines["inside"].items()) == [(0.1, 1), (1.0, 2), (0.01, 3)]


def test_variants_with_different_grids_share_one_table_and_keep_their_colours(monkeypatch):
    drawn, draw = [], figures.search_profile
    monkeypatch.setattr(figures, "search_profile", lambda *a: drawn.append(draw(*a)) or drawn[-1])
    plant({label: losses(1) for label in (("a", "0.1"), ("a", "0.3"), ("b", "0.5"), ("b", "0.6"))})
    index = Path("out/sweep.json")
    index.write_text(re.sub(r'"a.lr"(: "0.[56]")', r'"a.momentum"\1', index.read_text()))
    main(["report", "out"])
    header, first, _, third, _ = (row[:3] for row in Page("out").tables["results"])
    assert header == ["variant", "lr", "momentum"]
    assert (first, third) == (["a", "0.1", ""], ["b", "", "0.5"])
    assert len({figure.axes[0].lines[0].get_color() for figure in drawn}) == 2
