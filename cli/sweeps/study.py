"""A run or a sweep read back from its folder, with the seeds of each setting together."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..runs.headlines import Metrics
from .axes import Axis
from .index import INDEX, SweepRun, read_label, read_runs
from .plan import words
from .search import Rank, is_barely_better
from .statistics import Estimate, estimate

_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def final_values(run: SweepRun) -> dict[str, float]:
    """A run's last scalars. It has none unless it has finished."""
    numbers = {tag: value for tag, value in run.summary.items() if type(value) in (int, float)}
    return {tag: value for tag, value in numbers.items() if tag not in ("format", "seed")}


@dataclass(frozen=True, eq=False)
class Setting:
    """The runs that differ only in their seed."""

    labels: dict[str, str]
    runs: list[SweepRun]

    @property
    def name(self) -> str:
        return ", ".join(words(self.labels)) or "all seeds"

    @property
    def finished(self) -> list[SweepRun]:
        return [run for run in self.runs if run.status == "finished"]

    def value(self, option: str) -> Any:
        """A label, read as the command line would read it."""
        return read_label(self.labels[option])

    def by_seed(self, tag: str) -> dict[str, float]:
        seeds = ((run.labels.get("seed", ""), run.summary.get(tag)) for run in self.runs)
        return {seed: value for seed, value in seeds if value is not None}

    def successes(self, test: Callable[[SweepRun], bool]) -> int:
        return sum(map(test, self.runs))

    def estimate(self, tag: str) -> Estimate | None:
        return estimate(list(self.by_seed(tag).values()))

    def difference(self, other: "Setting", tag: str) -> Estimate | None:
        """This less `other`, paired by seed."""
        ours, theirs = self.by_seed(tag), other.by_seed(tag)
        return estimate([ours[seed] - theirs[seed] for seed in ours if seed in theirs])

    def rank(self, tag: str, better: str) -> Rank:
        """Least for the best setting. The number of runs that lack the tag counts first."""
        found = self.estimate(tag)
        if found is None:
            return len(self.runs), math.inf
        return len(self.runs) - found.count, -found.mean if better == "higher" else found.mean


def read_study(path: Path) -> list[Setting]:
    if not (path / INDEX).is_file():
        if (run := SweepRun.read(path, {"run": path.resolve().name})).identity is None:
            raise RunError(f"{path} is the folder of neither a run nor a sweep.")
        return [Setting(run.labels, [run])]
    seeds: dict[tuple[tuple[str, str], ...], dict[str, SweepRun]] = {}
    for run in read_runs(path):  # a run that repeats another counts once
        seeds.setdefault(run.setting, {}).setdefault(run.labels["seed"], run)
    return [Setting(dict(setting), list(runs.values())) for setting, runs in seeds.items()]


def by_variant(settings: list[Setting]) -> list[list[Setting]]:
    """Each variant's settings, in the sweep's order."""
    variants: dict[str | None, list[Setting]] = {}
    for setting in settings:
        variants.setdefault(setting.labels.get("variant"), []).append(setting)
    return list(variants.values())


def best_of_each(settings: list[Setting], tag: str, better: str) -> list[Setting]:
    return [min(group, key=lambda s: s.rank(tag, better)) for group in by_variant(settings)]


def axes_of(variant: list[Setting]) -> dict[str, Axis]:
    """The numeric options in which a variant's settings differ, with the values that were run."""
    axes = {}
    for option in (option for option in variant[0].labels if option != "variant"):
        values = {setting.labels[option]: setting.value(option) for setting in variant}
        if (axis := Axis.of(option, list(values.values()))) and axis.is_continuous:
            axes[option] = axis
    return axes


def edge_notes(settings: list[Setting], tag: str, better: str) -> list[str]:
    """A sentence for each variant whose best setting is on an edge, and beats those inside."""
    notes = []
    for variant, best in zip(
        by_variant(settings), best_of_each(settings, tag, better), strict=True
    ):
        least = best.rank(tag, better)
        level = [best, *(s for s in variant if is_barely_better(least, s.rank(tag, better)))]
        edges = [
            option
            for option, axis in axes_of(variant).items()
            if all(axis.is_end(setting.value(option)) for setting in level)
        ]
        if edges and best.estimate(tag):
            notes.append(
                f"The best setting, {best.name}, is on the edge of its grid in "
                f"{' and '.join(edges)}, so a better one may lie beyond it."
            )
    return notes


def declared_metrics(runs: Iterable[SweepRun]) -> Metrics:
    return reduce(operator.or_, (run.metrics for run in runs)) | Metrics.shipped()


def check_logged(tag: str, runs: Iterable[SweepRun], folder: Path) -> None:
    if tag not in (known := {name for run in runs for name in final_values(run)}):
        hint = "".join(f" Did you mean {close}?" for close in get_close_matches(tag, known, 1))
        raise RunError(f"No finished run in {folder} has logged {tag!r}.{hint}")


def criterion(text: str) -> tuple[str, Callable[[SweepRun], bool]]:
    """The tag in a condition such as `val/accuracy>=0.9`, and the test of a run against it."""
    try:
        tag, relation, number = re.split(r"\s*([<>]=?)\s*", text.strip())
        holds, bound = _RELATIONS[relation], float(number)
    except ValueError:
        raise RunError(f"--success must look like 'val/accuracy>=0.9', not {text!r}.") from None
    return tag, lambda run: run.summary.get(tag) is not None and holds(run.summary[tag], bound)
