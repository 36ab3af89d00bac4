"""A sweep file, expanded into its runs."""

import hashlib
import math
import re
from collections import ChainMap
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from ... import configs
from ..errors import RunError
from ..yaml_files import find_file, read_mapping, refuse_repeated_options

MAX_RUNS = 10_000
_KEYS = ("config", "seeds", "options", "grid", "variants")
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
        return [*self.args, f"--run_dir={out / self.name}"]

    def log(self, out: Path) -> Path:
        return out / "logs" / f"{self.name}.log"


def words(labels: dict[str, str]) -> list[str]:
    """Labels in brief: a name as it is, and an option as `lr=0.1`."""
    return [
        value if key in ("variant", "run") else f"{key.rpartition('.')[2]}={value}"
        for key, value in labels.items()
    ]


def read_plan(sweep: str, options: list[str]) -> list[Job]:
    """Every variant at every grid point with every seed; `options` go to each, last."""
    path = find_file(sweep, configs.SWEEPS)
    plan = read_mapping(path)
    seeds, common, variants, grid = _sections(plan, sweep)
    jobs = []
    for name, *values in product(variants or [None], *grid.values()):
        point = dict(zip(grid, values, strict=True))
        layers = [common, variants.get(name) or {}, point]
        config = ChainMap(*reversed(layers), plan).get("config")
        if not isinstance(config, str):
            raise RunError(f"{sweep}: `config` must name a shipped config or a file.")
        # Every layer is passed on whole, so they overlay each other as options always do.
        args = [word for layer in layers for word in _as_options(layer)]
        args = ["-c", _config(config, path.parent), *args]
        for seed in seeds:
            labels = ({"variant": name} if variants else {}) | point | {"seed": seed}
            labels = {str(key): as_text(value) for key, value in labels.items()}
            jobs.append(Job(labels, [*args, f"--seed_everything={seed}", *options]))
    if len({job.name for job in jobs}) < len(jobs):
        raise RunError(f"{sweep} lists a seed or a value twice.")
    return jobs


def as_text(value: Any) -> str:
    """A value as it is written on the command line and in a label."""
    if isinstance(value, str):
        return value
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]


def _sections(
    plan: dict[str, Any], sweep: str
) -> tuple[list[int], Options, dict[Any, Options], Options]:
    """The file's seeds, options, variants and grid."""
    if unknown := [key for key in plan if key not in _KEYS]:
        raise RunError(f"{sweep}: {unknown[0]!r} is not one of {', '.join(_KEYS)}.")
    seeds = plan.get("seeds", [0])
    common, variants, grid = (plan.get(key) or {} for key in ("options", "variants", "grid"))
    if not (_is_list(seeds) and all(type(seed) is int for seed in seeds)):
        raise RunError(f"{sweep}: `seeds` must be a list of integers, such as [0, 1, 2].")
    if not (isinstance(grid, dict) and all(map(_is_list, grid.values()))):
        raise RunError(f"{sweep}: `grid` must give each option a list of values.")
    if not isinstance(common, dict):
        raise RunError(f"{sweep}: `options` must give each option one value.")
    if not (
        isinstance(variants, dict) and all(isinstance(v or {}, dict) for v in variants.values())
    ):
        raise RunError(f"{sweep}: `variants` must give each name a mapping of options.")
    if (total := math.prod(map(len, [seeds, variants or [None], *grid.values()]))) > MAX_RUNS:
        raise RunError(f"{sweep} has {total:,} runs, and the limit is {MAX_RUNS:,}.")
    for layer in filter(None, (common, *variants.values(), grid)):
        refuse_repeated_options(layer, sweep)
        if taken := [key for key in layer if key in _SET_BY_THE_SWEEP]:
            raise RunError(f"{sweep} cannot set {taken[0]}: {_SET_BY_THE_SWEEP[taken[0]]}.")
    return seeds, common, variants, grid


def _as_options(layer: Options) -> list[str]:
    return [f"--{key}={as_text(value)}" for key, value in layer.items() if key != "config"]


def _config(name: str, beside: Path) -> str:
    """A shipped config keeps its name, and a file is found from the sweep's own."""
    path = find_file(name, configs.RUNS, beside)
    return name if name in configs.descriptions() else str(path)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0
