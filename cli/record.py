"""Write a run's record: its settings, its checkpoint, its summary and its curves."""

import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from ..callbacks.figures import training_curves
from ..callbacks.protocols import data_of
from ..callbacks.scheduled import publish_figure
from .errors import RunError
from .events import RunLogger, read_curves
from .folder import FORMAT, RunFolder, replacing, write_json, writing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own can lose a failed save in silence."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


class Record(Callback):
    """Keeps the folder up to date. `save` is called by `Guard`, and at the end of training."""

    def __init__(self, folder: RunFolder, settings: str, seed: int | None) -> None:
        self.folder, self._settings, self._seed = folder, settings, seed
        self._earlier: dict[str, float] = {}  # the summary at the checkpoint that was resumed
        self._started, self._ended = time.perf_counter(), False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()
        if trainer.is_global_zero and (saved := self.folder.read_config()) != self._settings:
            if saved is not None:
                kept = len(list(self.folder.path.glob("config-*.yaml")))
                with replacing(self.folder.path / f"config-{kept + 1}.yaml") as file:
                    file.write(saved.encode())
            with replacing(self.folder.config) as file:
                file.write(self._settings.encode())
            if classes := getattr(data_of(trainer), "classes", None):  # "ImageNet-100" is ambiguous
                with replacing(self.folder.path / "classes.txt") as file:
                    file.write("".join(f"{name}\n" for name in classes).encode())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            _flush(trainer)
            if curves := read_curves(self.folder.path):
                with writing(self.folder.figures):
                    publish_figure(trainer, self.folder.figures, "curves", training_curves(curves))
        self._ended = True
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        """Write the checkpoint last, so that everything up to its step is on disk if it is."""
        if not all(weight.isfinite().all() for weight in trainer.lightning_module.parameters()):
            raise RunError(
                f"The weights are not finite after step {trainer.global_step}. {self.kept}"
            )
        if trainer.is_global_zero:
            _flush(trainer)
            packages = ("gaugelab", "torch", "lightning")
            versions = {f"version/{package}": version(package) for package in packages}
            about = {
                "format": FORMAT,
                "finished": self._ended,
                "seed": self._seed,
                "version/python": platform.python_version(),
            }
            write_json(self.folder.summary, self.values(trainer) | about | versions)
        trainer.save_checkpoint(self.folder.checkpoint, weights_only=False)

    @property
    def kept(self) -> str:
        """What a run that must stop leaves behind."""
        if self.folder.checkpoint.exists():
            return f"The last good checkpoint is {self.folder.checkpoint}."
        return "No checkpoint had been written yet."

    def values(self, trainer: Trainer) -> dict[str, float]:
        """The last value of every scalar, with `step` and `fit_seconds`."""
        latest = {tag: float(value) for tag, value in trainer.callback_metrics.items()}
        seconds = self._earlier.get("fit_seconds", 0) + time.perf_counter() - self._started
        values = dict(sorted((self._earlier | latest).items()))
        return values | {"step": trainer.global_step, "fit_seconds": round(seconds, 3)}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["gaugelab"] = {
            "format": FORMAT,
            "config": self._settings,
            "values": self.values(trainer),
            "ended": self._ended,  # by itself, perhaps early, and not by a signal or a crash
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._earlier = checkpoint["gaugelab"]["values"]


def _flush(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, RunLogger):
            logger.experiment.flush()
