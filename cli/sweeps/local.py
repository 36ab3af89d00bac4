"""Start a sweep's runs on this machine, forked where it can be from one that has the imports."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from ..console import shorten_warnings
from ..mistakes import exit_on_mistakes
from ..runs.command import run_command
from .plan import Job


def run_here(
    jobs: list[Job], out: Path, workers: int | None, total: int
) -> Generator[tuple[Job, bool]]:
    """Each job as it ends, and whether it succeeded. The sweep's grid has `total` runs."""
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    if gpus and "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # Not by the number of runs left: the thread count changes a run's round-off.
    threads = max(1, cores // (workers or min(total, len(gpus) or cores)))
    if "OMP_NUM_THREADS" in os.environ:
        threads = min(threads, torch.get_num_threads())
    if "forkserver" in multiprocessing.get_all_start_methods():
        context: Any = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["gaugelab.cli.runs.command", "torch._dynamo"])
    else:
        context = multiprocessing.get_context("spawn")

    free, waiting = list(range(workers or len(gpus) or cores))[::-1], jobs[::-1]
    running: dict[Any, tuple[BaseProcess, Job, int]] = {}
    lifeline, held = context.Pipe(duplex=False)
    try:
        while waiting or running:
            while waiting and free:
                job, worker = waiting.pop(), free.pop()
                gpu = gpus[worker % len(gpus)] if gpus else None
                process = context.Process(target=_work, args=(job, out, threads, gpu, lifeline))
                process.start()
                running[process.sentinel] = process, job, worker
            for sentinel in wait(running):
                process, job, worker = running.pop(sentinel)
                process.join()
                free.append(worker)
                yield job, process.exitcode == 0
    finally:
        held.close()
        for process, _, _ in running.values():  # each saves before it exits
            process.join()


def _stop_with_the_sweep(lifeline: Connection) -> None:
    """The sweep closes this pipe to stop its runs, or by dying. On Windows, `terminate` kills."""
    wait([lifeline])
    signal.raise_signal(signal.SIGTERM)


def _work(job: Job, out: Path, threads: int, gpu: str | None, lifeline: Connection) -> None:
    threading.Thread(target=_stop_with_the_sweep, args=[lifeline], daemon=True).start()
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    torch.set_num_threads(threads)
    with job.log(out).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv[1:] = ["fit", *job.options(out)]  # Lightning starts any other ranks from this
    shorten_warnings()
    gc.freeze()  # the libraries' objects live as long as the run
    with exit_on_mistakes():
        run_command("fit", job.options(out))
