"""Settings as text: reading a file of them, and which may change once a run has begun."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from .. import configs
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


def read_yaml(name: str, shipped: Path) -> tuple[Path, dict[str, Any]]:
    """The file of that name in the folder `shipped`, or else at that path, and its contents."""
    names = configs.descriptions(shipped)
    path = shipped / f"{name}.yaml" if name in names else Path(name).expanduser()
    try:
        contents = yaml.safe_load(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        close = get_close_matches(path.stem, names, 1)
        hint = f"Did you mean {close[0]}?" if close else "`gaugelab configs` lists them."
        raise RunError(f"{name!r} is neither a file nor a shipped name. {hint}") from None
    except UnicodeError:
        raise RunError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, yaml.YAMLError) as error:
        raise RunError(f"Cannot read {name}: {error}".replace("<unicode string>", name)) from None
    if not isinstance(contents, dict):
        raise RunError(f"{name} holds no settings: it should have lines like `key: value`.")
    return path, contents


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


def same_length(saved: str, wanted: str) -> bool:
    """Whether the two allow a run the same number of steps and the same time."""
    old, new = flatten(saved), flatten(wanted)
    return all(
        old.get(name) == new.get(name) for name in old | new if name.startswith("trainer.max_")
    )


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
