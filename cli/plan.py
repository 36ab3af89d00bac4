"""A sweep file, expanded into its runs."""

import hashlib
import math
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from .. import configs
from .errors import RunError
from .settings import read_yaml

MAX_RUNS = 10_000
_KEYS = ("config", "seeds", "options", "grid", "variants")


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
    path, plan = read_yaml(sweep, configs.SWEEPS)
    if unknown := [key for key in plan if key not in _KEYS]:
        raise RunError(f"{sweep}: {unknown[0]!r} is not one of {', '.join(_KEYS)}.")
    seeds, grid, variants = (
        plan.get("seeds", [0]),
        plan.get("grid") or {},
        plan.get("variants") or {},
    )
    if not (_is_list(seeds) and all(isinstance(seed, int) for seed in seeds)):
        raise RunError(f"{sweep}: `seeds` must be a list of integers, such as [0, 1, 2].")
    if not (isinstance(grid, dict) and all(map(_is_list, grid.values()))):
        raise RunError(f"{sweep}: `grid` must give each option a list of values.")
    if not isinstance(common := plan.get("options") or {}, dict):
        raise RunError(f"{sweep}: `options` must give each option one value.")
    if not (
        isinstance(variants, dict) and all(isinstance(v or {}, dict) for v in variants.values())
    ):
        raise RunError(f"{sweep}: `variants` must give each name a mapping of options.")
    if (total := math.prod(map(len, [seeds, variants or [None], *grid.values()]))) > MAX_RUNS:
        raise RunError(f"{sweep} has {total:,} runs, and the limit is {MAX_RUNS:,}.")

    jobs, shipped, found = [], configs.descriptions(), {}
    for name, *point, seed in product(variants or [None], *grid.values(), seeds):
        chosen = dict(zip(grid, point, strict=True))
        settings = common | (variants.get(name) or {}) | chosen
        if not isinstance(config := settings.pop("config", plan.get("config")), str):
            raise RunError(f"{sweep}: `config` must name a shipped config or a file.")
        if config not in found:
            beside = config if config in shipped else str(path.parent / Path(config).expanduser())
            found[config] = beside
            read_yaml(beside, configs.RUNS)  # now, and not once for every run
        args = [f"--{option}={_text(value)}" for option, value in settings.items()]
        labels = ({"variant": name} if variants else {}) | chosen | {"seed": seed}
        labels = {str(key): _text(value) for key, value in labels.items()}
        jobs.append(
            Job(labels, ["-c", found[config], *args, f"--seed_everything={seed}", *options])
        )
    if len({job.name for job in jobs}) < len(jobs):
        raise RunError(f"{sweep} lists a seed or a value twice.")
    return jobs


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]
