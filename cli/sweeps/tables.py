"""What a sweep writes beside its runs: two CSV files, and TensorBoard's table."""

from contextlib import closing
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore[reportAttributeAccessIssue]
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ..csv_files import is_number, write_csv
from .index import SweepRun

TABLES = ("results.csv", "curves.csv")
_HPARAMS = ".hparams"  # ends the name of the event file that holds a run's row


def write_tables(out: Path, runs: list[SweepRun]) -> None:
    rows = [
        {"run": run.folder.path.name, "status": run.status} | run.labels | run.summary
        for run in runs
    ]
    first = ["run", "status", *(key for run in runs for key in run.labels)]
    columns = list(dict.fromkeys([*first, *(column for row in rows for column in row)]))
    write_csv(out / TABLES[0], columns, ([row.get(c) for c in columns] for row in rows))
    finished = [run for run in runs if run.status == "finished"]
    points = (
        (run.folder.path.name, step, tag, value)
        for run in finished
        for tag, curve in run.folder.read_curves().items()
        for step, value in curve.items()
    )
    write_csv(out / TABLES[1], ["run", "step", "tag", "value"], points)
    textual = {key for run in runs for key, text in run.labels.items() if not is_number(text)}
    for run in finished:
        typed = {key: text if key in textual else float(text) for key, text in run.labels.items()}
        _write_hparams(run.folder.path, typed)


def _write_hparams(folder: Path, labels: dict[str, Any]) -> None:
    """TensorBoard takes the row's metrics from the scalars that are in the folder already."""
    if not any(folder.glob(f"events.out.tfevents.*{_HPARAMS}")):
        with closing(EventFileWriter(str(folder), filename_suffix=_HPARAMS)) as writer:
            writer.add_event(Event(summary=hparams_pb(labels, trial_id=folder.name)))
