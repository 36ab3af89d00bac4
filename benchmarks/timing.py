"""Interleaved timing, so that every contender meets the same machine."""

import ctypes
import gc
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Event, Thread

import psutil
import torch

from gaugelab.cli.cpu import tune_process

tune_process()  # the command's settings, which the peers get too
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Seconds(float):
    """What a contender returns if it keeps its own time, to leave out its set-up."""


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def race(
    title: str, contenders: Mapping[str, Callable[[], object]], rounds: int = 5, calls: int = 1
) -> dict[str, float]:
    """Print and return the median seconds a call. The first contender is the one to beat.

    Each round times `calls` calls of each. One more call before them warms up and measures the
    peak memory; with no rounds, it is also the one that is timed.
    """
    times, peaks = {name: [] for name in contenders}, {}
    for name, run in contenders.items():
        with _peak_memory() as peaks[name]:
            times[name] += [_time(run, 1)] * (rounds == 0)
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(_time(run, calls))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"\n{title} ({DEVICE.type}, {torch.get_num_threads()} threads)")
    for name, seconds in medians.items():
        speed, extra = next(iter(medians.values())) / seconds, max(peaks[name]) - peaks[name][0]
        print(f"  {name:<42}{1000 * seconds:11,.1f} ms {speed:6.2f}x {extra / 2**20:+7,.0f} MB")
    return medians


def _time(run: Callable[[], object], calls: int) -> float:
    start = now()
    for _ in range(calls):
        result = run()
    return result if isinstance(result, Seconds) else (now() - start) / calls


@contextmanager
def _peak_memory() -> Iterator[list[int]]:
    """Bytes in use, sampled: on the GPU, or else by this process and its children."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        yield (samples := [torch.cuda.memory_allocated()])
        samples.append(torch.cuda.max_memory_allocated())
        return
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier contender freed would hide it
    samples, done, us = [], Event(), psutil.Process()

    def sample() -> float:
        start = time.thread_time()
        with suppress(psutil.Error):  # a child has just ended
            family = [process.memory_full_info() for process in (us, *us.children(recursive=True))]
            samples.append(sum(getattr(memory, "pss", memory.uss) for memory in family))
        return time.thread_time() - start

    def watch() -> None:
        while not done.wait(20 * sample()):  # a twentieth of a core
            pass

    sample()
    (watcher := Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
        sample()
