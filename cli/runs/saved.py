"""What a checkpoint or a snapshot says about its run, in whichever format it was written."""

from dataclasses import dataclass, replace
from typing import Any

from ...datamodules import MODEL_ARGUMENTS
from .headlines import Metrics
from .identity import Identity


@dataclass(frozen=True)
class Stage:
    """Steps that were trained under one set of settings: all that it takes to train them again.

    A run has a new stage when it is made longer, moved to other hardware, or branched.

    Attributes:
        start: The steps taken before it.
        settings: The resolved config, as YAML.
        data: The state of a `StreamDataModule`.
        directory: The working directory that relative paths and imports started from.
        threads: Their number changes the round-off.
    """

    start: int
    settings: str
    data: dict[str, Any] | None
    directory: str | None
    threads: int | None

    @property
    def identity(self) -> Identity:
        return Identity(self.settings, self.data)

    def continues(self, earlier: "Stage") -> bool:
        return replace(self, start=earlier.start) == earlier


@dataclass(frozen=True)
class Saved:
    """The entry `gaugelab` of a checkpoint, which `Record` writes.

    Attributes:
        identity: The run's settings and data.
        step: The optimizer steps taken.
        ended: Whether training ended by itself, perhaps early, and not by a signal or a crash.
        summary: The contents of `summary.json` at that step; None in format 1.
        model_arguments: What the data told the model, such as the number of classes.
        metrics: What the model and the callbacks declared about their tags.
        stages: How it was trained, from step 0. A branch's begin with its parent's.
        origin: The entries of its summary that say where its weights came from.
    """

    identity: Identity
    step: int
    ended: bool
    summary: dict[str, Any] | None
    model_arguments: dict[str, Any] | None
    metrics: Metrics
    stages: list[Stage]
    origin: dict[str, Any]

    @classmethod
    def from_contents(cls, contents: dict[str, Any]) -> "Saved":
        entry = contents["gaugelab"]
        if entry["format"] == 1:
            return _from_format_1(contents)
        lone = Stage(0, entry["config"], entry["data"], entry["directory"], None)
        return cls(
            Identity(entry["config"], entry["data"]),
            entry["summary"]["step"],
            entry["summary"]["finished"],
            entry["summary"],
            entry["model_arguments"],
            Metrics(**entry["metrics"]),
            [Stage(**stage) for stage in entry.get("stages", ())] or [lone],
            entry.get("origin", {}),
        )


def _from_format_1(contents: dict[str, Any]) -> Saved:
    """Format 1 left the data's state and the model's arguments to Lightning's own entries."""
    entry, known = contents["gaugelab"], contents.get("hyper_parameters", {})
    data_class = Identity(entry["config"]).options.get("data") or ""
    stage = Stage(0, entry["config"], contents.get(data_class.rpartition(".")[2]), None, None)
    arguments = {name: known[name] for name in MODEL_ARGUMENTS if name in known} or None
    step, ended = contents["global_step"], entry["ended"]
    return Saved(stage.identity, step, ended, None, arguments, Metrics(), [stage], {})
