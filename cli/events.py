"""The run's TensorBoard events: writing them into its folder, and reading them back."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

Curves = dict[str, dict[int, float]]  # tag -> step -> value


class RunLogger(TensorBoardLogger):
    """Logs straight into the run's folder. Whatever was logged from `first_step` on is void."""

    def __init__(self, folder: Path, first_step: int) -> None:
        super().__init__(
            folder,
            name="",
            version="",
            default_hp_metric=False,
            purge_step=first_step,
            flush_secs=10,
        )

    def save(self) -> None:
        """No `hparams.yaml`: `config.yaml` is the record."""


def read_curves(folder: Path) -> Curves:
    """Every scalar of a run, with one value a step however often the run was resumed."""
    curves: Curves = {}
    for event in _events(folder):
        if event.session_log.status == event.session_log.START:
            curves = {
                tag: {step: value for step, value in curve.items() if step < event.step}
                for tag, curve in curves.items()
            }
        for value in event.summary.value:
            if value.HasField("simple_value"):
                curves.setdefault(value.tag, {})[event.step] = value.simple_value
    return {tag: curve for tag, curve in curves.items() if curve}


def _events(folder: Path) -> Iterator[Any]:
    """The events of every file, oldest file first. Their names tell only the second."""
    files = [LegacyEventFileLoader(str(p)).Load() for p in folder.glob("events.out.tfevents.*")]
    begun = [(first, rest) for rest in files if (first := next(rest, None))]
    for first, rest in sorted(begun, key=lambda file: file[0].wall_time):
        yield first
        yield from rest
