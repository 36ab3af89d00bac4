"""Interleaved timing, so that every contender meets the same machine."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def medians(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 9, calls: int = 1
) -> dict[str, float]:
    """Median seconds a call. Each round times `calls` calls of each; the first is a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def show(title: str, seconds: Mapping[str, float], peer: str) -> None:
    print(f"\n{title} ({device().type}, {torch.get_num_threads()} threads)")
    for name, value in seconds.items():
        print(
            f"  {name:<34}{1000 * value:9.1f} ms  {seconds[peer] / value:6.2f}x the speed of {peer}"
        )
