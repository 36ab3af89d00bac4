"""Weights kept along the way, for `load_run(folder, step=...)`. Configs name this class."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from ..callbacks import ScheduledCallback
from .files import FORMAT, replacing
from .runs.folder import RunFolder
from .runs.record import Record


class Snapshots(ScheduledCallback):
    """Saves the weights under `snapshots/`, from step 0 on.

    Args:
        every: Save at multiples of this step.
        per_decade: Save this many times for each factor of ten in the step.
    """

    option = "snapshots"

    def __init__(self, every: int | None = None, per_decade: int | None = None) -> None:
        super().__init__(every, per_decade)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        if trainer.state.fn != "fit":
            return {}
        snapshot: dict[str, Any] = {
            "gaugelab": {"format": FORMAT},
            "state_dict": module.state_dict(),
        }
        for callback in trainer.callbacks:  # pyright: ignore[reportAttributeAccessIssue]
            if isinstance(callback, Record | WeightAveraging):  # as they fill in a checkpoint
                callback.on_save_checkpoint(trainer, module, snapshot)
        if trainer.is_global_zero:
            path = RunFolder(Path(trainer.default_root_dir)).snapshot(trainer.global_step)
            with replacing(path) as file:
                torch.save(snapshot, file)
        return {}
