"""A run or a sweep read back from its folder, with the seeds of each setting together."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import RunError
from .folder import RunFolder, read_json
from .plan import words
from .statistics import Estimate, estimate
from .tables import INDEX

_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Trial:
    """One run. `values` are its final scalars, and are empty unless it has finished."""

    folder: RunFolder
    seed: str
    status: str
    values: dict[str, float]


@dataclass(frozen=True, eq=False)
class Setting:
    """The runs that differ only in their seed."""

    labels: dict[str, str]
    trials: list[Trial]

    @property
    def name(self) -> str:
        return ", ".join(words(self.labels)) or "all seeds"

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "finished"]

    def by_seed(self, tag: str) -> dict[str, float]:
        return {trial.seed: trial.values[tag] for trial in self.trials if tag in trial.values}

    def successes(self, test: Callable[[Trial], bool]) -> int:
        return sum(map(test, self.trials))

    def estimate(self, tag: str) -> Estimate | None:
        return estimate(list(self.by_seed(tag).values()))

    def difference(self, other: "Setting", tag: str) -> Estimate | None:
        """This less `other`, paired by seed."""
        ours, theirs = self.by_seed(tag), other.by_seed(tag)
        return estimate([ours[seed] - theirs[seed] for seed in ours if seed in theirs])

    def rank(self, tag: str) -> tuple[int, float]:
        """Lower is better. A run that lacks the tag, as by not grokking, counts before the mean."""
        found = self.estimate(tag)
        if found is None:
            return len(self.trials), math.inf
        return len(self.trials) - found.count, -found.mean if "accuracy" in tag else found.mean


def read_study(path: Path) -> list[Setting]:
    if not (path / INDEX).is_file():
        if RunFolder(path).read_config() is None:
            raise RunError(f"{path} is the folder of neither a run nor a sweep.")
        return [Setting({"run": path.resolve().name}, [_trial(path, "", failed=False)])]
    settings: dict[tuple[str, ...], Setting] = {}
    for run in read_json(path / INDEX)["runs"]:
        labels = {key: value for key, value in run["labels"].items() if key != "seed"}
        setting = settings.setdefault(tuple(labels.values()), Setting(labels, []))
        setting.trials.append(_trial(path / run["name"], run["labels"]["seed"], run["failed"]))
    return list(settings.values())


def best_of_each(settings: list[Setting], tag: str) -> list[Setting]:
    """Each variant's best setting by `tag`, in the sweep's order."""
    variants: dict[str | None, list[Setting]] = {}
    for setting in settings:
        variants.setdefault(setting.labels.get("variant"), []).append(setting)
    return [min(group, key=lambda setting: setting.rank(tag)) for group in variants.values()]


def criterion(text: str) -> tuple[str, Callable[[Trial], bool]]:
    """The tag in a condition such as `val/accuracy>=0.9`, and the test of a run against it."""
    try:
        tag, relation, number = re.split(r"\s*([<>]=?)\s*", text.strip())
        holds, bound = _RELATIONS[relation], float(number)
    except ValueError:
        raise RunError(f"--success must look like 'val/accuracy>=0.9', not {text!r}.") from None
    return tag, lambda trial: tag in trial.values and holds(trial.values[tag], bound)


def _trial(path: Path, seed: str, failed: bool) -> Trial:
    folder = RunFolder(path)
    summary: dict[str, Any] = {} if failed else folder.read_summary()
    if not summary.get("finished"):
        return Trial(folder, seed, "failed" if failed else "unfinished", {})
    numbers = {tag: value for tag, value in summary.items() if type(value) in (int, float)}
    values = {tag: value for tag, value in numbers.items() if tag not in ("format", "seed")}
    return Trial(folder, seed, "finished", values)
