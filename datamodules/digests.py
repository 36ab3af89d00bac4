"""Digests of large data, remembered in the user's cache folder so that it is read only once."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

# Data below both limits is hashed at every start, which takes a few hundredths of a second.
LARGE_BYTES = 2**24
LARGE_FILES = 1000
CLOCK_TICK = 2.0  # seconds between the file times of the coarsest file system, FAT


class _Status(NamedTuple):
    """What the file system says of a list of files."""

    key: str  # changes with any edit, rename or replacement
    large: bool
    last_change: float


def remembered(method: str, paths: Callable[[], Iterable[Path]], compute: Callable[[], str]) -> str:
    """The result of `compute`, which is called again only when one of the files has changed.

    A cache that is damaged or cannot be written costs time and nothing else.

    Args:
        method: Names what `compute` does. It must change whenever the result would.
        paths: Lists the files that `compute` reads, in order.
        compute: Reads them, and returns one line of text.
    """
    status = _status(method, paths())
    if not status.large:
        return compute()
    entry = user_cache_path("gaugelab", appauthor=False) / "digests" / status.key
    if (value := _read(entry)) is not None:
        return value
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
        except (OSError, NotImplementedError):  # the second, on a file system without locks
            return compute()
        if (value := _read(entry)) is not None:  # another process held the lock and computed it
            return value
        # A second edit within one tick leaves a file's times as they are, so let the tick end.
        time.sleep(min(max(status.last_change + CLOCK_TICK - time.time(), 0), CLOCK_TICK))
        value = compute()
        if _status(method, paths()) == status:
            with suppress(OSError):
                entry.write_text(f"{_checksum(entry, value)} {value}", "utf-8")
        return value


def _status(method: str, paths: Iterable[Path]) -> _Status:
    key, files, size, last_change = hashlib.sha256(method.encode()), 0, 0, 0.0
    for path in paths:
        stat = path.stat()
        # A program can set mtime back, but not ctime. The device's number differs between nodes.
        numbers = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
        key.update(b"\0%s\0%d %d %d %d" % (os.fsencode(path), *numbers))
        files, size = files + 1, size + stat.st_size
        last_change = max(last_change, stat.st_mtime, stat.st_ctime)
    return _Status(key.hexdigest(), size >= LARGE_BYTES or files >= LARGE_FILES, last_change)


def _read(entry: Path) -> str | None:
    try:
        checksum, _, value = entry.read_text("utf-8").partition(" ")
    except (OSError, UnicodeError):
        return None
    return value if checksum == _checksum(entry, value) else None


def _checksum(entry: Path, value: str) -> str:
    return hashlib.sha256(f"{entry.name} {value}".encode()).hexdigest()
