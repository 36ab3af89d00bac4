"""A sweep file, expanded into its runs."""

import hashlib
import math
import re
from collections import ChainMap
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from ... import configs
from ..errors import RunError
from ..runs.branches.parent import Parent
from ..runs.parser import early_option, path_option
from ..yaml_files import find_file, read_mapping, refuse_repeated_options
from .search import Point, Refinement, read_refinement

MAX_RUNS = 10_000
REPLAYS = ".replays"  # in a sweep's folder, while its branches may need them
_KEYS = ("config", "seeds", "options", "grid", "variants", "refine")
_SET_BY_THE_SWEEP = {
    "seed_everything": "list the seeds under `seeds`",
    "seed": "list the seeds under `seeds`",
    "run_dir": "each run has its own folder under --out",
}

Options = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One run of a sweep: `labels` tell it from the others, and `args` start it."""

    labels: dict[str, str]
    args: list[str]

    @property
    def name(self) -> str:
        """A folder name that is readable, safe anywhere, and the same if the sweep grows."""
        exact = ",".join(words(self.labels))
        safe = re.sub(r"[^\w.,=+-]", "_", exact).lstrip(".")[:150]
        return safe if safe == exact else f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"

    def options(self, out: Path) -> list[str]:
        """The options of `gaugelab fit`, in a sweep whose folder is `out`."""
        return [*self.args, f"--replay_dir={out / REPLAYS}", f"--run_dir={out / self.name}"]

    def log(self, out: Path) -> Path:
        return out / "logs" / f"{self.name}.log"


def words(labels: dict[str, str]) -> list[str]:
    """Labels in brief: a name as it is, and an option as `lr=0.1`."""
    return [
        value if key in ("variant", "run") else f"{key.rpartition('.')[2]}={value}"
        for key, value in labels.items()
    ]


@dataclass(frozen=True)
class Variant:
    """Options that change together, and the grid on which they run. A lone one has no name."""

    name: str | None
    options: Options
    grid: dict[str, list[Any]]

    @property
    def points(self) -> list[Point]:
        return [
            dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())
        ]


@dataclass(frozen=True)
class Plan:
    """A sweep file. `common` is overlaid by a variant, its grid, and then the `command_line`."""

    path: Path
    seeds: list[int]  # none means 0, or a branch's parent's
    common: Options
    variants: list[Variant]
    refinement: Refinement | None
    command_line: list[str]

    @cached_property
    def jobs(self) -> list[Job]:
        """Every variant at every point of its grid, with every seed."""
        return [job for v in self.variants for point in v.points for job in self.jobs_at(v, point)]

    def jobs_at(self, variant: Variant, point: Point) -> list[Job]:
        layers = [self.common, variant.options, point]
        config = ChainMap(*reversed(layers)).get("config")
        # Every layer is passed on whole, so they overlay each other as options always do.
        args = [word for layer in layers for word in _as_options(layer)]
        if isinstance(config, str):
            args = ["-c", _config(config, self.path.parent), *args]
        elif config is not None or not early_option([*args, *self.command_line], "branch_from"):
            raise RunError(f"{self.path}: `config` must name a shipped config or a file.")
        named = {} if variant.name is None else {"variant": variant.name}
        labels = named | {str(key): as_text(value) for key, value in point.items()}
        jobs, everything = [], [*args, *self.command_line]
        by_seed = _origin(everything) if "{seed}" in "".join(everything) else []
        for seed in self.seeds or [_seed_of_parent(everything)]:
            given = ["--figures=false"] if jobs else []  # a report shows only the first seed's
            given += [*args, f"--seed_everything={seed}", *self.command_line]
            given += [word.replace("{seed}", str(seed)) for word in by_seed]
            jobs.append(Job(labels | {"seed": str(seed)}, given))
        return jobs


def read_plan(sweep: str, options: list[str]) -> Plan:
    """A shipped sweep or a file; `options` go to each of its runs, last."""
    path = find_file(sweep, configs.SWEEPS)
    contents = read_mapping(path)
    if unknown := [key for key in contents if key not in _KEYS]:
        raise RunError(f"{sweep}: {unknown[0]!r} is not one of {', '.join(_KEYS)}.")
    seeds, common = contents.get("seeds", []), contents.get("options") or {}
    if "seeds" in contents and not (_is_list(seeds) and all(type(seed) is int for seed in seeds)):
        raise RunError(f"{sweep}: `seeds` must be a list of integers, such as [0, 1, 2].")
    if not isinstance(common, dict):
        raise RunError(f"{sweep}: `options` must give each option one value.")
    variants = _variants(contents, sweep)
    for layer in (common, *(part for v in variants for part in (v.options, v.grid))):
        refuse_repeated_options(layer, sweep)
        if taken := [key for key in layer if key in _SET_BY_THE_SWEEP]:
            raise RunError(f"{sweep} cannot set {taken[0]}: {_SET_BY_THE_SWEEP[taken[0]]}.")

    refinement = read_refinement(contents.get("refine"), [v.grid for v in variants], sweep)
    most = refinement.max_settings if refinement else 0
    settings = sum(max(most, math.prod(map(len, v.grid.values()))) for v in variants)
    total = max(1, len(seeds)) * settings
    if total > MAX_RUNS:
        raise RunError(f"{sweep} has up to {total:,} runs, and the limit is {MAX_RUNS:,}.")
    common = {"config": contents.get("config")} | common
    plan = Plan(path, seeds, common, variants, refinement, options)
    if len({job.name for job in plan.jobs}) < len(plan.jobs):
        raise RunError(f"{sweep} lists a seed or a value twice.")
    return plan


def as_text(value: Any) -> str:
    """A value as it is written on the command line and in a label."""
    if isinstance(value, str):
        return value
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]


def _variants(contents: dict[str, Any], sweep: str) -> list[Variant]:
    """A variant's own `grid` adds options to the sweep's, or gives one of those other values."""
    named = contents.get("variants") or {}
    if not (isinstance(named, dict) and all(isinstance(v or {}, dict) for v in named.values())):
        raise RunError(f"{sweep}: `variants` must give each name a mapping of options.")
    variants = []
    for name, options in [(as_text(n), dict(v or {})) for n, v in named.items()] or [(None, {})]:
        shared, own = contents.get("grid") or {}, options.pop("grid", None) or {}
        if not all(isinstance(g, dict) and all(map(_is_list, g.values())) for g in (shared, own)):
            raise RunError(f"{sweep}: `grid` must give each option a list of values.")
        variants.append(Variant(name, options, shared | own))
    return variants


def _origin(args: list[str]) -> list[str]:
    """The options that name the weights to start from."""
    found = {key: early_option(args, key) for key in ("branch_from", "weights_from")}
    return [f"--{key}={value}" for key, value in found.items() if value]


def _seed_of_parent(args: list[str]) -> int:
    if (path := path_option(args, "branch_from")) is None:
        return 0
    return int(Parent.read(path, None).base.identity.options["seed_everything"])


def _as_options(layer: Options) -> list[str]:
    return [f"--{key}={as_text(value)}" for key, value in layer.items() if key != "config"]


def _config(name: str, beside: Path) -> str:
    """A shipped config keeps its name, and a file is found from the sweep's own."""
    path = find_file(name, configs.RUNS, beside)
    return name if name in configs.descriptions() else str(path)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0
