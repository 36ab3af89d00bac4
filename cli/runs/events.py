"""The run's TensorBoard events: writing them into its folder, and reading them back."""

import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore[reportAttributeAccessIssue]

from ..errors import RunWarning

Curves = dict[str, dict[int, float]]  # tag -> step -> value
EVENT_FILES = "events.out.tfevents.*"
_FRAMING = 16  # bytes around each event: its length and two checksums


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


def read_curves(folder: Path, saved_step: int = 0, finished: bool = False) -> Curves:
    """Every scalar of a run, with one value a step however often the run was resumed.

    It warns if events from before the run's last save are lost.

    Args:
        folder: Holds the event files.
        saved_step: The step of that save. Events after it may have been cut off by a kill.
        finished: Whether the run ended at that step, so that its curves must reach it.
    """
    curves: Curves = {}
    damaged: dict[str, int] = {}  # by file, the last step that could be read
    files = sorted(map(_EventFile, folder.glob(EVENT_FILES)), key=lambda file: file.begun)
    for file in files:
        step = 0
        for event in file:
            if event.session_log.status == event.session_log.START:
                curves = {
                    tag: {step: value for step, value in curve.items() if step < event.step}
                    for tag, curve in curves.items()
                }
                damaged = {name: last for name, last in damaged.items() if last < event.step}
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves.setdefault(value.tag, {})[event.step] = value.simple_value
            step = max(step, event.step)
        if file.unread:
            damaged[file.path.name] = step

    reached = max((step for curve in curves.values() for step in curve), default=0)
    faults = [f"{name} is cut off at step {s:,}" for name, s in damaged.items() if s <= saved_step]
    if finished and files and reached < saved_step:
        faults.append(f"its events end at step {reached:,} of {saved_step:,}")
    if faults:
        message = f"The curves of {folder} lack steps: {'; '.join(faults)}."
        warnings.warn(message, RunWarning, stacklevel=2)
    return {tag: curve for tag, curve in curves.items() if curve}


class _EventFile:
    """The events of one file as far as they can be read, and the count of `unread` bytes."""

    def __init__(self, path: Path) -> None:
        self.path, self.unread = path, path.stat().st_size
        self._events = self._read()
        self._first = list(islice(self._events, 1))
        # Names tell only the second, so files are ordered by their first events.
        self.begun = self._first[0].wall_time if self._first else path.stat().st_mtime

    def __iter__(self) -> Iterator[Any]:
        return chain(self._first, self._events)

    def _read(self) -> Iterator[Any]:
        for record in RawEventFileLoader(str(self.path)).Load():
            self.unread = max(0, self.unread - len(record) - _FRAMING)
            yield Event.FromString(record)
