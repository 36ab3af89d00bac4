"""Write a run's record: its settings, its checkpoint, its summary and its curves."""

import platform
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from ...callbacks.figures import training_curves
from ...callbacks.protocols import data_of
from ...callbacks.scheduled import publish_figure
from ...datamodules import MODEL_ARGUMENTS, StreamDataModule
from ...lightning_modules.hyperparameters import plain
from ..errors import RunError
from ..files import FORMAT, replacing, write_json, write_text, writing
from .events import RunLogger, read_curves
from .folder import RunFolder
from .headlines import Metrics


class Record(Checkpoint):
    """Keeps the folder up to date. `save` is called by `Guard`, and at the end of training.

    Attributes:
        has_begun: Whether the folder now holds work, or a change to earlier work, that must stay.
    """

    def __init__(self, folder: RunFolder, settings: str, seed: int | None, directory: Path) -> None:
        self.folder, self.has_begun = folder, False
        self._settings, self._seed, self._directory = settings, seed, directory
        self._earlier: dict[str, float] = {}  # the values at the checkpoint that was resumed
        self._latest: dict[str, Any] = {}  # the entry of the latest checkpoint
        self._started, self._ended = time.perf_counter(), False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()
        self._latest = self._entry(trainer)
        if not trainer.is_global_zero:
            return
        folder, earlier = self.folder, self.folder.read_config()
        self.has_begun = earlier is not None
        if earlier not in (None, self._settings):
            kept = len(list(folder.path.glob("config-*.yaml")))
            write_text(folder.path / f"config-{kept + 1}.yaml", earlier)
        write_text(folder.config, self._settings)
        if classes := getattr(data_of(trainer), "classes", None):  # a list's name can be ambiguous
            write_text(folder.path / "classes.txt", "".join(f"{name}\n" for name in classes))
        if summary := folder.read_summary():  # a finished run is being made longer
            write_json(folder.summary, summary | {"finished": False})

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.has_begun = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            _flush(trainer)
            if curves := read_curves(self.folder.path):
                with writing(self.folder.figures):
                    publish_figure(trainer, self.folder.figures, "curves", training_curves(curves))
        self._ended = True
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        """Write the events, the checkpoint and the summary. Each vouches for those before it."""
        if not all(weight.isfinite().all() for weight in trainer.lightning_module.parameters()):
            raise RunError(
                f"The weights are not finite after step {trainer.global_step}. {self.kept}"
            )
        if trainer.is_global_zero:
            _flush(trainer)
        trainer.save_checkpoint(self.folder.checkpoint, weights_only=False)
        if trainer.is_global_zero:
            write_json(self.folder.summary, self._latest["summary"])

    @property
    def kept(self) -> str:
        """What a run that must stop leaves behind."""
        if self.folder.checkpoint.exists():
            return f"The last good checkpoint is {self.folder.checkpoint}."
        return "No checkpoint had been written yet."

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["gaugelab"] = self._latest = self._entry(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._earlier = checkpoint["gaugelab"]["values"]

    def identify_(self, checkpoint: dict[str, Any]) -> None:
        """Name the run in a checkpoint of weights alone, for which Lightning asks no callback."""
        progress = {"step": checkpoint["global_step"], "finished": False}
        checkpoint.setdefault("gaugelab", self._latest | {"values": {}, "summary": progress})

    def _entry(self, trainer: Trainer) -> dict[str, Any]:
        """What `Saved` reads."""
        data, values = data_of(trainer), self._values(trainer)
        state = data.state_dict() if isinstance(data, StreamDataModule) else None
        about = {
            "format": FORMAT,
            "finished": self._ended,
            "seed": self._seed,
            "data_hash": state and state.get("content_hash"),
        }
        metrics = Metrics.declared_by([trainer.lightning_module], trainer.callbacks)  # pyright: ignore[reportAttributeAccessIssue]
        return {
            "format": FORMAT,
            "config": self._settings,
            "data": state,
            "values": values,
            "summary": values | about | _VERSIONS,
            "directory": str(self._directory),
            "model_arguments": {
                n: plain(getattr(data, n)) for n in MODEL_ARGUMENTS if hasattr(data, n)
            },
            "metrics": asdict(metrics),
        }

    def _values(self, trainer: Trainer) -> dict[str, float]:
        """The last value of every scalar, with `step` and `fit_seconds`."""
        latest = {tag: float(value) for tag, value in trainer.callback_metrics.items()}
        seconds = self._earlier.get("fit_seconds", 0) + time.perf_counter() - self._started
        values = dict(sorted((self._earlier | latest).items()))
        return values | {"step": trainer.global_step, "fit_seconds": round(seconds, 3)}


class RunCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own can lose a failed save in silence."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self._record = record

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        self._record.identify_(checkpoint)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


_VERSIONS = {"version/python": platform.python_version()} | {
    f"version/{package}": version(package) for package in ("gaugelab", "torch", "lightning")
}


def _flush(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, RunLogger):
            logger.experiment.flush()
