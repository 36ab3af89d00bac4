"""A run's folder: where each thing is, and writing that a crash cannot leave half done."""

import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout

from .errors import RunError

FORMAT = 1  # of checkpoints, summaries and a sweep's index
CONFIG_HEADER = "# A gaugelab run's settings"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, parent: Path) -> "RunFolder":
        """Make the next numbered folder in `parent`. Simultaneous callers get different ones."""
        with writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            taken = [int(child.name) for child in parent.iterdir() if child.name.isdecimal()]
            for number in count(max(taken, default=0) + 1):
                with suppress(FileExistsError):
                    (parent / f"{number:03d}").mkdir()
                    return cls(parent / f"{number:03d}")
        raise AssertionError

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def figures(self) -> Path:
        return self.path / "figures"

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshots" / f"step-{step:07d}.pt"

    def snapshot_steps(self) -> list[int]:
        return sorted(int(path.stem[5:]) for path in self.path.glob("snapshots/step-*.pt"))

    def read_config(self) -> str | None:
        """The run's settings as YAML, or None if no run has begun here."""
        if not self.config.is_file():
            return None
        text = self.config.read_text("utf-8-sig", errors="replace")
        if not text.startswith(CONFIG_HEADER):
            raise RunError(f"{self.path} is not a run folder: its config.yaml is someone else's.")
        return text

    def read_summary(self) -> dict[str, Any]:
        return read_json(self.summary) if self.summary.exists() else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system drops the lock however this process ends."""
        lock = FileLock(self.path / ".lock", blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise RunError(f"Another live run is using {self.path}.") from None
        was_empty = [child.name for child in self.path.iterdir()] == [".lock"]
        try:
            yield
        finally:
            children = list(self.path.iterdir())
            if was_empty and all(child.name.startswith((".lock", "events.")) for child in children):
                shutil.rmtree(self.path, ignore_errors=True)  # refused before it began
            lock.release()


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


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Strict JSON: a value that is not finite becomes null."""
    finite = json.loads(json.dumps(values), parse_constant=lambda _: None)
    with replacing(path) as file:
        file.write(json.dumps(finite, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}.") from error
    _check_format(path, values.get("format", FORMAT))
    return values


def read_tensors(path: Path) -> dict[str, Any]:
    """A checkpoint or a snapshot, on the CPU. Nothing in the file is executed."""
    if not path.is_file():
        raise RunError(f"There is no checkpoint at {path}.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them
            if name := archive.testzip():
                raise zipfile.BadZipFile(name)
        contents = torch.load(path, map_location="cpu", weights_only=True)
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
