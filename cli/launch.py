"""Start a sweep's runs on this machine, forked from one process that has done the imports."""

import multiprocessing
import os
import sys
from collections.abc import Generator
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from .plan import Job


def run_here(jobs: list[Job], out: Path, slots: int | None) -> Generator[tuple[Job, bool]]:
    """Each job as it ends, and whether it succeeded. `fit` itself skips or resumes a run."""
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    if gpus and "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # Not by the number of runs left: the thread count changes a run's round-off.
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
                yield job, process.exitcode == 0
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
    with job.log(out).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv[1:] = ["fit", *job.options(out)]
    main()
