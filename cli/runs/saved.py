"""What a checkpoint or a snapshot says about its run, in whichever format it was written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...datamodules import MODEL_ARGUMENTS
from .headlines import Metrics
from .identity import Identity


@dataclass(frozen=True)
class Saved:
    """The entry `gaugelab` of a checkpoint, which `Record` writes.

    Attributes:
        identity: The run's settings and data.
        step: The optimizer steps taken.
        ended: Whether training ended by itself, perhaps early, and not by a signal or a crash.
        summary: The contents of `summary.json` at that step; None in format 1.
        directory: The working directory that relative paths and imports started from.
        model_arguments: What the data told the model, such as the number of classes.
        metrics: What the model and the callbacks declared about their tags.
    """

    identity: Identity
    step: int
    ended: bool
    summary: dict[str, Any] | None
    directory: Path | None
    model_arguments: dict[str, Any] | None
    metrics: Metrics

    @classmethod
    def from_contents(cls, contents: dict[str, Any]) -> "Saved":
        entry = contents["gaugelab"]
        if entry["format"] == 1:
            return _from_format_1(contents)
        return cls(
            Identity(entry["config"], entry["data"]),
            entry["summary"]["step"],
            entry["summary"]["finished"],
            entry["summary"],
            Path(entry["directory"]),
            entry["model_arguments"],
            Metrics(**entry["metrics"]),
        )


def _from_format_1(contents: dict[str, Any]) -> Saved:
    """Format 1 left the data's state and the model's arguments to Lightning's own entries."""
    entry, known = contents["gaugelab"], contents.get("hyper_parameters", {})
    data_class = Identity(entry["config"]).options.get("data") or ""
    identity = Identity(entry["config"], contents.get(data_class.rpartition(".")[2]))
    arguments = {name: known[name] for name in MODEL_ARGUMENTS if name in known} or None
    return Saved(
        identity, contents["global_step"], entry["ended"], None, None, arguments, Metrics()
    )
