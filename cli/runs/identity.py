"""What makes a run that run: its resolved settings, and the content of its data.

A checkpoint holds both. Whatever resumes, evaluates, reopens or pools runs compares them here.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...datamodules import StreamDataModule
from ..errors import RunError
from ..yaml_files import by_option, load_yaml

# Where and on what a run goes, as opposed to what it computes.
CIRCUMSTANCES = frozenset(
    {
        "checkpoint_minutes",
        "data.cache_dir",
        "data.num_workers",
        "tf32",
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
)
# Where the data is read from. These may change if a hash vouches for what is found there.
LOCATIONS = frozenset({"data.classes", "data.path", "data.root"})
LENGTHS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time")


@dataclass(frozen=True)
class Identity:
    """A run's settings and data.

    Attributes:
        settings: The resolved config, as YAML.
        data: The state of a `StreamDataModule`, which holds the data's hash.
        bound_to_data: False for a run that has saved nothing, and so may start again on any data.
    """

    settings: str
    data: Mapping[str, Any] | None = None
    bound_to_data: bool = True

    @cached_property
    def options(self) -> dict[str, Any]:
        """The settings by their names on the command line."""
        return dict(by_option(load_yaml(self.settings)))

    @property
    def data_hash(self) -> str | None:
        """The data's SHA-256, or the weaker fingerprint that format 1 kept."""
        data = self.data or {}
        return data.get("content_hash") or (repr(old) if (old := data.get("fingerprint")) else None)

    def changes(self, wanted: "Identity") -> list[str]:
        """The options with which `wanted` would compute something else, or stop sooner."""
        movable = self.data_hash or not self.bound_to_data
        free = CIRCUMSTANCES | LOCATIONS if movable else CIRCUMSTANCES
        old, new = self.options, wanted.options
        names = [name for name in old | new if old.get(name) != new.get(name)]
        return [
            name
            for name in outermost(names)
            if not is_within(name, free) and not _is_longer(name, old.get(name), new.get(name))
        ]

    def differences(self, wanted: "Identity") -> list[str]:
        """`changes`, and the limits that `wanted` would raise."""
        limits = [n for n in LENGTHS if self.options.get(n) != wanted.options.get(n)]
        names = dict.fromkeys([*self.changes(wanted), *limits])
        return [name for name in names if name not in CIRCUMSTANCES]

    def same_length(self, wanted: "Identity") -> bool:
        return all(self.options.get(name) == wanted.options.get(name) for name in LENGTHS)

    def check_settings(self, wanted: "Identity", *, training: bool) -> None:
        """Raise unless `wanted` continues this very run, or else evaluates it."""
        changed = self.changes(wanted)
        if not training:
            changed = [n for n in changed if is_within(n, {"model", "data", "seed_everything"})]
        if changed:
            old, new = self.options, wanted.options
            lines = [
                f"  {name} was {old.get(name)}, and is now {new.get(name)}" for name in changed
            ]
            advice = "Put them back, on the command line or in the config"
            advice += ", or give another folder for a new run." if training else "."
            raise RunError("\n".join(["This run began with other settings:", *lines, advice]))

    def check_data(self, datamodule: object) -> None:
        """Raise unless `datamodule` holds what the run was trained on."""
        if self.data is not None and isinstance(datamodule, StreamDataModule):
            datamodule.load_state_dict(dict(self.data))


def is_within(name: str, sections: Iterable[str]) -> bool:
    """Whether the option is one of `sections`, or lies inside one."""
    return any(name == section or name.startswith(f"{section}.") for section in sections)


def outermost(names: list[str]) -> list[str]:
    """Of a changed class and its arguments, only the class."""
    return [name for name in names if not is_within(name, {*names} - {name})]


def _is_longer(name: str, old: Any, new: Any) -> bool:
    return name in LENGTHS and old not in (None, -1) and (new in (None, -1) or new > old)
