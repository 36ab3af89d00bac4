"""Which settings a run may change once it has begun."""

from collections.abc import Iterator
from typing import Any

import yaml

from .errors import RunError

# Where and on what a run goes, as opposed to what it computes.
MOVABLE = {
    "checkpoint_minutes",
    "data.cache_dir",
    "data.num_workers",
    "data.path",
    "data.root",
    "trainer.accelerator",
    "trainer.default_root_dir",
    "trainer.devices",
    "trainer.enable_progress_bar",
    "trainer.logger",
    "trainer.max_time",
    "trainer.num_nodes",
    "trainer.plugins",
    "trainer.profiler",
    "trainer.strategy",
}


def flatten(settings: str) -> dict[str, Any]:
    """YAML settings by the dotted names that they have on the command line."""

    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict):
            yield name, value
            return
        for key, item in value.items():
            inner = name if key in ("init_args", "class_path") else f"{name}.{key}".lstrip(".")
            yield from walk(inner, item)

    return dict(walk("", yaml.safe_load(settings)))


def refuse_changes(saved: str, wanted: str, *, training: bool) -> None:
    """Raise unless `wanted` continues, or evaluates, the very run that `saved` describes."""
    old, new = flatten(saved), flatten(wanted)
    changed: list[str] = []
    for name in old | new:
        within = {".".join(name.split(".")[:depth]) for depth in range(1, name.count(".") + 2)}
        if old.get(name) == new.get(name) or within & {*MOVABLE, *changed}:
            continue
        if name == "trainer.max_steps" and (new[name] > old[name] > 0 or new[name] == -1):
            continue
        if training or within & {"model", "data", "seed_everything"}:
            changed.append(name)
    if changed:
        lines = [f"  {name} was {old.get(name)}, and is now {new.get(name)}" for name in changed]
        advice = "Give another --run_dir for a new run." if training else "Leave those options out."
        raise RunError("\n".join(["This run began with other settings:", *lines, advice]))
