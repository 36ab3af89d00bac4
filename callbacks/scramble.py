"""Start training from another point of the same orbit."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from .errors import MeasurementError
from .protocols import Symmetric, require


class Scramble(Callback):
    """Before the first step, moves the weights at random along every gauge.

    The network is then the same function, so a DDC optimizer trains it as before. Others need not.

    Args:
        spread: The largest shift, and the logarithm of the largest scale.
    """

    def __init__(self, spread: float = 1.0) -> None:
        if not 0 <= spread <= 10:
            raise MeasurementError(f"spread must be from 0 to 10, not {spread}.")
        self.spread = spread

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            generator = torch.Generator().manual_seed(0)  # the same move on every rank
            for gauge in require(pl_module, Symmetric, self).symmetries:
                gauge.randomize_(self.spread, generator)
