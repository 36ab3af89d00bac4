"""`gaugelab sweep`: many runs side by side, forked from one process that has done the imports."""

import csv
import io
import multiprocessing
import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from .console import say
from .errors import RunError
from .events import read_curves
from .folder import RunFolder, replacing
from .plan import Job, read_plan


def run_sweep(args: Sequence[str]) -> None:
    parser = ArgumentParser(
        "gaugelab sweep", description="Any other option goes to every run.", allow_abbrev=False
    )
    parser.add_argument("sweep", help="a shipped sweep's name, or a YAML file")
    parser.add_argument("--out", required=True, help="the folder for the runs and the tables")
    parser.add_argument("--jobs", type=int, help="runs at a time; by default one a GPU, or a core")
    given, options = parser.parse_known_args(args)
    if given.jobs is not None and given.jobs < 1:
        raise RunError(f"--jobs must be positive, not {given.jobs}.")
    jobs, out = read_plan(given.sweep, options), Path(given.out).expanduser()

    failed: list[Job] = []
    with RunFolder(out).locked():
        (out / "logs").mkdir(exist_ok=True)
        for done, (job, code) in enumerate(_execute(jobs, out, given.jobs), 1):
            failed += [job] if code else []
            last_line = (
                _log(out, job).read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
            )
            say(f"{done}/{len(jobs)}", job.name + (f"  FAILED: {last_line}" if code else ""))
        _write_tables(jobs, failed, out)
    say("results", f"{out / 'results.csv'}, {out / 'curves.csv'}")
    if failed:
        raise RunError(
            f"{len(failed)} of {len(jobs)} runs failed; their output is in {out / 'logs'}."
        )


def _execute(jobs: list[Job], out: Path, slots: int | None) -> Iterator[tuple[Job, int | None]]:
    """Each job with its exit code. `fit` itself skips a finished run and resumes a broken one."""
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    if gpus and "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    threads = max(1, cores // (slots or min(len(jobs), len(gpus) or cores)))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gaugelab.cli.command", "torch._dynamo"])

    free, waiting = list(range(slots or len(gpus) or cores)), jobs[::-1]
    running: dict[Any, tuple[BaseProcess, Job, int]] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.pop(), free.pop()
                gpu = gpus[slot % len(gpus)] if gpus else None
                process = context.Process(target=_work, args=(job, out, threads, gpu))
                process.start()
                running[process.sentinel] = process, job, slot
            for sentinel in wait(running):
                process, job, slot = running.pop(sentinel)
                process.join()
                free.append(slot)
                yield job, process.exitcode
    finally:
        for process, _, _ in running.values():  # each saves before it exits
            process.terminate()
        for process, _, _ in running.values():
            process.join()


def _work(job: Job, out: Path, threads: int, gpu: str | None) -> None:
    from .main import main

    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    torch.set_num_threads(threads)
    with _log(out, job).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv[1:] = ["fit", *job.args, f"--run_dir={out / job.name}"]
    main()


def _log(out: Path, job: Job) -> Path:
    return out / "logs" / f"{job.name}.log"


def _write_tables(jobs: list[Job], failed: list[Job], out: Path) -> None:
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
        for job in jobs
        for tag, curve in read_curves(out / job.name).items()
        for step, value in curve.items()
    )
    _write_csv(out / "curves.csv", ["run", "step", "tag", "value"], points)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")  # pyright: ignore[reportArgumentType]
        writer = csv.writer(text)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)
        text.detach()


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading quote; numbers stay numbers."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(cell)
        except ValueError:
            return f"'{cell}"
    return cell
