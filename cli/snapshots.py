"""Weights kept along the way, for `load_run(folder, step=...)`."""

from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer

from ..callbacks import ScheduledCallback
from .folder import FORMAT, RunFolder, replacing


class Snapshots(ScheduledCallback):
    """Saves the weights under `snapshots/`, from step 0 on.

    Args:
        every: Save at multiples of this step.
        per_decade: Save this many times for each factor of ten in the step.
    """

    def __init__(self, every: int | None = None, per_decade: int | None = None) -> None:
        super().__init__(every, per_decade)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        if trainer.is_global_zero and trainer.state.fn == "fit":
            path = RunFolder(Path(trainer.default_root_dir)).snapshot(trainer.global_step)
            with replacing(path) as file:
                torch.save(
                    {"gaugelab": {"format": FORMAT}, "state_dict": module.state_dict()}, file
                )
        return {}
