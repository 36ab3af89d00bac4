"""Batches made in worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from .errors import DataError
from .stream import Batch, seeded


def load_in_workers(
    make: Callable[..., Batch], requests: Iterable[tuple[Any, ...]], workers: int, pin_memory: bool
) -> Iterator[Batch]:
    """`make(*request)` for each request, in order."""
    loader = DataLoader(
        _Calls(make),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_leave_signals_to_the_parent,
        generator=seeded(0),
    )
    for batch in loader:
        if isinstance(batch, DataError):
            raise batch
        yield batch


class _Calls(Dataset[Any]):
    """Has workers call a function. A user's mistake is handed back, without their traceback."""

    def __init__(self, function: Callable[..., Batch]) -> None:
        self._function = function

    def __getitem__(self, index: tuple[Any, ...]) -> Batch | DataError:
        try:
            return self._function(*index)
        except DataError as error:
            return error


def _leave_signals_to_the_parent(worker: int) -> None:
    """A terminal or a scheduler signals every process, but the parent needs its workers to save."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
    stops = {getattr(signal, name) for name in names if hasattr(signal, name)}
    if not hasattr(signal, "sigwaitinfo"):  # macOS and Windows cannot tell who sent one
        for number in stops - {signal.SIGTERM}:  # with which the parent ends its workers
            signal.signal(number, signal.SIG_IGN)
        return
    # Not `getppid`, which may be a fork server.
    parent = getattr(multiprocessing.parent_process(), "pid", None)
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo(stops).si_pid != parent:
            continue
        os._exit(0)

    threading.Thread(target=obey_only_the_parent, daemon=True).start()
