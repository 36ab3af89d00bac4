"""Sums of two integers, modulo a number that the model is not told."""

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .modular import MAX_MODULUS
from .stream import seeded
from .tensors import TensorDataModule

MAX_PAIRS = 10**7
MAX_RANGE = 10**9
FAR = 10**18  # test operands lie between the training range and this


class IntegerSums(TensorDataModule):
    """Pairs `[a, b]` and `(a + b) mod modulus`. The test split lies beyond the training range.

    Args:
        modulus: From 2 to 4,096.
        max_operand: Training and validation operands are below this.
        pairs: How many distinct pairs to draw, or all of them if there are fewer.
        train_fraction: The share of those to train on.
        batch_size: Pairs in a step, over all devices.
        split_seed: Decides the pairs, whatever the run's seed.
    """

    same_for_every_seed = True

    def __init__(
        self,
        modulus: int = 15,
        max_operand: int = 1000,
        pairs: int = 80_000,
        train_fraction: float = 0.8,
        batch_size: int | None = 1024,
        split_seed: int = 0,
    ) -> None:
        super().__init__(batch_size)
        limits = {
            "modulus": (modulus, MAX_MODULUS),
            "max_operand": (max_operand, MAX_RANGE),
            "pairs": (pairs, MAX_PAIRS),
        }
        for name, (value, limit) in limits.items():
            if not 2 <= value <= limit:
                raise DataError(f"{name} must be from 2 to {limit:,}, not {value}.")
        pairs = min(pairs, max_operand**2)
        cut = self.train_count(train_fraction, pairs)
        self.num_classes, self.vocab_size = modulus, max_operand

        rng = seeded(split_seed)
        drawn = np.random.default_rng(rng.initial_seed()).choice(
            max_operand**2, pairs, replace=False
        )
        near = torch.from_numpy(np.stack(np.divmod(drawn, max_operand), 1))
        far = torch.randint(max_operand, FAR, (pairs - cut, 2), generator=rng)

        def labelled(operands: Tensor) -> tuple[Tensor, Tensor]:
            return operands, operands.sum(1) % modulus

        self.tensors = {
            "train": labelled(near[:cut]),
            "val": labelled(near[cut:]),
            "test": labelled(far),
        }
