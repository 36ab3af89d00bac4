"""Writing that a crash cannot leave half done, and reading what was written that way."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout

from .errors import RunError

FORMAT = 2  # of checkpoints, snapshots, summaries and a sweep's index
LOCK = ".lock"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or a forbidden folder as such."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the latter from the former
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise RunError(f"Cannot write {path}: {cause.strerror or cause}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other commands out. The lock ends with this process at the latest."""
    lock = FileLock(folder / LOCK, blocking=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(f"Another live run is using {folder}.") from None
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    """A file that holds this text already is left as it is."""
    if not (path.is_file() and path.read_bytes() == text.encode()):
        with replacing(path) as file:
            file.write(text.encode())


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Strict JSON: a value that is not finite becomes null."""
    finite = json.loads(json.dumps(values), parse_constant=lambda _: None)
    write_text(path, json.dumps(finite, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}.") from error
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise RunError(f"{path} was not written by the gaugelab command.")
    _check_format(path, values["format"])
    return values


def read_tensors(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """A checkpoint or a snapshot, on the CPU. Nothing in the file is executed.

    With `lazily` the tensors are mapped, not read, and their checksums are not verified.
    """
    if not path.is_file():
        raise RunError(f"There is no checkpoint at {path}.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them
            if not lazily and (name := archive.testzip()):
                raise zipfile.BadZipFile(name)
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except Exception as error:  # a damaged archive can fail in many ways
        raise RunError(f"{path} is damaged, or is not a checkpoint.") from error
    if not isinstance(contents, dict) or "gaugelab" not in contents:
        raise RunError(f"{path} was not written by the gaugelab command.")
    _check_format(path, contents["gaugelab"]["format"])
    return contents


def _check_format(path: Path, found: int) -> None:
    if found > FORMAT:
        raise RunError(
            f"{path} has format {found}, and this gaugelab reads up to {FORMAT}. Upgrade."
        )
