"""Random streams that follow from the seed, the step and the rank."""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..lightning_internals import batch_number


class Reseed(Callback):
    """Seeds every generator before each batch.

    A resumed run then needs no saved random state, and ranks draw different dropout masks.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        keys = (self._seed, batch_number(trainer), trainer.global_rank)
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
