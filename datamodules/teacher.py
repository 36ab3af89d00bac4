"""Regression on a random teacher network: the smallest task with a gauge."""

import torch

from .errors import DataError
from .stream import Split, seeded
from .tensors import TensorDataModule

MAX_NUMBERS = 2**28  # in a split's inputs or the teacher's hidden layer


class TeacherRegression(TensorDataModule):
    """Gaussian inputs, and the noisy outputs of a fixed two-layer ReLU network.

    Args:
        features: Size of an input.
        outputs: Size of a target.
        teacher_width: The teacher's hidden units.
        samples: In each of the training, validation and test splits.
        noise: Standard deviation of the noise on targets of about unit size.
        batch_size: Samples in a step, over all devices. None is the full batch.
        split_seed: Decides the teacher and the samples, whatever the run's seed.
    """

    same_for_every_seed = True

    def __init__(
        self,
        features: int = 16,
        outputs: int = 4,
        teacher_width: int = 8,
        samples: int = 4096,
        noise: float = 0.1,
        batch_size: int | None = 128,
        split_seed: int = 0,
    ) -> None:
        super().__init__(batch_size)
        sizes = (features, outputs, teacher_width)
        if min(*sizes, samples) < 1 or max(*sizes, samples) * max(sizes) > MAX_NUMBERS:
            raise DataError(
                f"Sizes must be positive, and no matrix may pass {MAX_NUMBERS:,} numbers."
            )
        self.features, self.outputs = features, outputs
        rng = seeded(split_seed)
        first = torch.randn(features, teacher_width, generator=rng) / features**0.5
        second = torch.randn(teacher_width, outputs, generator=rng) * (2 / teacher_width) ** 0.5
        splits: tuple[Split, ...] = ("train", "val", "test")
        self.tensors = {}
        for split in splits:
            inputs = torch.randn(samples, features, generator=rng)
            errors = noise * torch.randn(samples, outputs, generator=rng)
            self.tensors[split] = inputs, (inputs @ first).relu() @ second + errors

    def hash_content(self) -> None:
        """The settings fix the data, whose round-off differs between machines."""
