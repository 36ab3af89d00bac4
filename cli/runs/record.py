"""Write a run's record: its settings, its checkpoint, its summary and its curves."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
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
from .identity import Identity
from .pretrained import keep_architecture
from .saved import Stage


class Record(Checkpoint):
    """Keeps the folder up to date. `save` is called by `Guard`, and at the end of training.

    Args:
        folder: The run's.
        settings: The resolved config.
        stages: Those of the steps that were trained before.
        origin: Entries for the summary that say where the weights came from.
        is_replay: Whether the last of `stages` is being trained again, so that none is added.

    Attributes:
        has_begun: Whether the folder now holds work, or a change to earlier work, that must stay.
        draws: Whether it draws the curves when training ends.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: str,
        stages: Sequence[Stage],
        origin: Mapping[str, Any],
        *,
        is_replay: bool = False,
    ) -> None:
        self.folder, self.has_begun, self._is_replay = folder, False, is_replay
        self.draws = True
        self._settings, self._stages, self._origin = settings, list(stages), dict(origin)
        seed = Identity(settings).options["seed_everything"]
        self._seed, self._directory = None if seed is False else seed, str(Path.cwd())
        self._earlier: dict[str, float] = {}  # the values at the checkpoint that was resumed
        self._latest: dict[str, Any] = {}  # the entry of the latest checkpoint
        self._started, self._ended = time.perf_counter(), False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()
        step, data, threads = trainer.global_step, _data_state(trainer), torch.get_num_threads()
        stage = Stage(step, self._settings, data, self._directory, threads)
        if not (self._is_replay or (self._stages and stage.continues(self._stages[-1]))):
            self._stages.append(stage)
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
            write_text(folder.classes, "".join(f"{name}\n" for name in classes))
        if not folder.checkpoint.exists():
            with writing(folder.architecture):
                keep_architecture(pl_module, data_of(trainer), folder.architecture)
        if summary := folder.read_summary():  # a finished run is being made longer
            write_json(folder.summary, summary | {"finished": False})

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.has_begun = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self.draws:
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
        data, state, values = data_of(trainer), _data_state(trainer), self._values(trainer)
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
            "summary": values | about | self._origin | _VERSIONS,
            "directory": self._directory,
            "model_arguments": {
                n: plain(getattr(data, n)) for n in MODEL_ARGUMENTS if hasattr(data, n)
            },
            "metrics": asdict(metrics),
            "stages": [asdict(stage) for stage in self._stages],
            "origin": self._origin,
        }

    def _values(self, trainer: Trainer) -> dict[str, float]:
        """The last value of every scalar, with `step` and `fit_seconds`."""
        latest = {tag: float(value) for tag, value in trainer.callback_metrics.items()}
        seconds = self._earlier.get("fit_seconds", 0) + time.perf_counter() - self._started
        values = dict(sorted((self._earlier | latest).items()))
        return values | {"step": trainer.global_step, "fit_seconds": round(seconds, 3)}


class RunCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own can lose a failed save in silence.

    `adapt_` may change a checkpoint after it is read, and before anything is restored from it.
    """

    def __init__(self, record: Record, adapt_: Callable[[dict[str, Any]], None] | None) -> None:
        super().__init__()
        self._record, self._adapt_ = record, adapt_

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if self._adapt_:
            self._adapt_(checkpoint)
        return checkpoint

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        self._record.identify_(checkpoint)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


_VERSIONS = {"version/python": platform.python_version()} | {
    f"version/{package}": version(package) for package in ("gaugelab", "torch", "lightning")
}


def _data_state(trainer: Trainer) -> dict[str, Any] | None:
    return data.state_dict() if isinstance(data := data_of(trainer), StreamDataModule) else None


def _flush(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, RunLogger):
            logger.experiment.flush()
