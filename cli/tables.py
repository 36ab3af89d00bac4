"""What a sweep writes beside its runs: an index, two CSV files and TensorBoard's table."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore[reportAttributeAccessIssue]
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from .events import read_curves
from .folder import FORMAT, RunFolder, replacing, write_json
from .plan import Job

INDEX = "sweep.json"
_HPARAMS = ".hparams"  # ends the name of the event file that holds a run's row


def write_index(out: Path, jobs: list[Job], failed: list[Job]) -> None:
    """Which runs make up the sweep. A report can be made from this while they are going."""
    runs = [{"name": job.name, "labels": job.labels, "failed": job in failed} for job in jobs]
    write_json(out / INDEX, {"format": FORMAT, "runs": runs})


def write_tables(out: Path, jobs: list[Job], failed: list[Job]) -> None:
    finished = [job for job in jobs if job not in failed]
    rows = [
        {"run": job.name, "status": "failed" if job in failed else "finished"}
        | job.labels
        | ({} if job in failed else RunFolder(out / job.name).read_summary())
        for job in jobs
    ]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    _write_csv(out / "results.csv", columns, ([row.get(c) for c in columns] for row in rows))
    points = (
        (job.name, step, tag, value)
        for job in finished
        for tag, curve in read_curves(out / job.name).items()
        for step, value in curve.items()
    )
    _write_csv(out / "curves.csv", ["run", "step", "tag", "value"], points)
    numeric = [key for key in jobs[0].labels if all(_is_number(job.labels[key]) for job in jobs)]
    for job in finished:
        _write_hparams(out / job.name, job.labels | {k: float(job.labels[k]) for k in numeric})


def _write_hparams(folder: Path, labels: dict[str, Any]) -> None:
    """TensorBoard takes the row's metrics from the scalars that are in the folder already."""
    if not any(folder.glob(f"events.out.tfevents.*{_HPARAMS}")):
        with closing(EventFileWriter(str(folder), filename_suffix=_HPARAMS)) as writer:
            writer.add_event(Event(summary=hparams_pb(labels, trial_id=folder.name)))


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")  # pyright: ignore[reportArgumentType]
        writer = csv.writer(text)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)
        text.detach()


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading quote; numbers stay numbers."""
    formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if formula and not _is_number(cell) else cell


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
