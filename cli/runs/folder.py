"""A run's folder: where each thing is, and whether a new run may be written there."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..files import LOCK, locked, read_json, read_tensors, writing
from ..yaml_files import read_mapping
from .events import EVENT_FILES, Curves, read_curves
from .saved import Saved

CONFIG_HEADER = "# A gaugelab run's settings"
_LOG_SUFFIXES = (".err", ".log", ".out")  # a shell or Slurm opens these before the run starts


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

    @property
    def pictures(self) -> list[Path]:
        """The figures that have been drawn, as PNG."""
        return sorted(self.figures.glob("*.png"))

    @property
    def classes(self) -> Path:
        return self.path / "classes.txt"

    @property
    def architecture(self) -> Path:
        """What a pretrained model needs besides its weights, such as its tokenizer."""
        return self.path / "architecture"

    @property
    def replay(self) -> "RunFolder":
        """Where a branch trains its parent's steps again, before it begins."""
        return RunFolder(self.path / ".replay")

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshots" / f"step-{step:07d}.pt"

    def snapshot_steps(self) -> list[int]:
        return sorted(int(path.stem[5:]) for path in self.path.glob("snapshots/step-*.pt"))

    def read_config(self) -> str | None:
        """The text of `config.yaml`, which may have been edited, or None if there is none."""
        if not self.config.is_file():
            return None
        text = self.config.read_text("utf-8-sig", errors="replace")
        if not text.startswith(CONFIG_HEADER):
            if not self.checkpoint.exists():
                raise RunError(
                    f"{self.path} is not a run folder: its config.yaml is someone else's."
                )
            read_mapping(self.config)
        return text

    def read_saved(self) -> Saved | None:
        """What the checkpoint says about the run, without reading its tensors."""
        if not self.checkpoint.exists():
            return None
        return Saved.from_contents(read_tensors(self.checkpoint, lazily=True))

    def read_summary(self) -> dict[str, Any]:
        return read_json(self.summary) if self.summary.exists() else {}

    def read_curves(self) -> Curves:
        summary = self.read_summary()
        return read_curves(self.path, summary.get("step", 0), summary.get("finished", False))

    def check_free(self) -> None:
        """Raise unless training can start here from its beginning and overwrite nothing."""
        if self.read_config() is not None:
            if self.summary.exists():
                raise RunError(
                    f"{self.path} holds a run's results, but its checkpoints/last.ckpt is gone. "
                    "Put that back to go on, or give another folder for a new run."
                )
            return
        killed_at_start = (self.path / LOCK).exists()
        for entry in sorted(self.path.glob("[!.]*")):
            is_ours = killed_at_start and entry.match(EVENT_FILES)
            if not (is_ours or entry.suffix in _LOG_SUFFIXES):
                raise RunError(
                    f"{self.path} is not a run folder, and is not empty: it holds {entry.name}. "
                    "Give a new or an empty folder."
                )

    @contextmanager
    def claimed(self, has_begun: Callable[[], bool], is_new: bool) -> Iterator[None]:
        """Lock the folder. A command that fails before it `has_begun` leaves nothing behind."""
        had_lock = (self.path / LOCK).exists()
        with locked(self.path):
            before = {*self.path.iterdir()} - {None if had_lock else self.path / LOCK}
            try:
                yield
            except BaseException:
                if not has_begun():
                    for entry in [self.path] if is_new else {*self.path.iterdir()} - before:
                        with suppress(OSError):
                            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                raise
