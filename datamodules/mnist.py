"""Arithmetic on handwritten digits: from an image of x and a step k, to (x + k) mod 10."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import DataError
from .stream import Batch, Split, seeded, send
from .tensors import TensorDataModule

UNSEEN = (*range(-8, -1), *range(2, 9))  # 9 is left out: it equals -1


class MnistArithmetic(TensorDataModule):
    """Batches `((images, steps), digits)`; training adds target images and unseen steps.

    The validation split is cut from MNIST's training set, so the test set decides nothing.

    Args:
        root: A folder in torchvision's layout, `MNIST/raw/...`. Missing files are downloaded.
        seen: The steps to train on.
        unseen: The steps to evaluate zero-shot.
        val_size: Training images held out for validation.
        batch_size: Images in a step, over all devices.
        augment: The strength of random affine maps of the input image. At 1 they reach 10 degrees,
            10% in scale and 2 pixels.
        split_seed: Decides which images are held out, whatever the run's seed.
    """

    eval_batch_size = 250
    same_for_every_seed = True

    def __init__(
        self,
        root: str = "data",
        seen: Sequence[int] = (-1, 1),
        unseen: Sequence[int] = UNSEEN,
        val_size: int = 5000,
        batch_size: int = 128,
        augment: float = 0.0,
        split_seed: int = 0,
    ) -> None:
        super().__init__(batch_size)
        if not seen or not unseen or {*seen} & {*unseen} or max(map(abs, [*seen, *unseen])) > 100:
            raise DataError(
                "seen and unseen must each list steps from -100 to 100, and share none."
            )
        if not 0 <= augment <= 5:
            raise DataError(f"augment must be from 0 to 5, not {augment}.")
        self.root, self.seen, self.unseen = Path(root).expanduser(), list(seen), list(unseen)
        self.val_size, self.augment, self.split_seed = val_size, augment, split_seed

    def prepare_data(self) -> None:
        self._read(train=True, download=True)

    def setup(self, stage: str) -> None:
        images, digits = self._read(train=True)
        if not 0 < self.val_size < len(digits):
            raise DataError(f"val_size must be from 1 to {len(digits) - 1}, not {self.val_size}.")
        order = torch.randperm(len(digits), generator=seeded(self.split_seed))
        val, train = order[: self.val_size], order[self.val_size :]
        train = train[digits[train].argsort(stable=True)]  # by digit, to draw targets from
        self._counts = digits[train].bincount(minlength=10)
        if not self._counts.all():
            raise DataError(f"val_size {self.val_size} leaves a digit with no training image.")
        self.tensors = {
            "train": (images[train], digits[train]),
            "val": (images[val], digits[val]),
            "test": self._read(train=False),
        }

    def batch(self, split: Split, indices: Tensor) -> Batch:
        images, digits = super().batch(split, indices)
        steps = torch.tensor(self.seen, device=indices.device)[indices % len(self.seen)]
        return (images[:, None] / 255, steps), digits

    def train_batch(self, indices: Tensor, share: slice, step: int) -> Batch:
        # Drawn for the whole batch, so that a sample gets the same on any number of devices.
        noise = torch.rand(len(indices), 7, generator=seeded(self.order_seed, step, 1))[share]
        drawn = [
            torch.tensor(choices)[(noise[:, column] * len(choices)).long()]
            for column, choices in enumerate([self.seen, self.unseen])
        ]
        steps, unseen = send(torch.stack(drawn), indices.device)
        noise = send(noise, indices.device)
        counts = self._counts = send(self._counts, indices.device)
        images, digits = super().batch("train", indices[share])
        images = images[:, None] / 255
        if self.augment:
            images = _affine(images, self.augment * (2 * noise[:, 3:] - 1))
        answers = (digits + steps) % 10
        chosen = (counts.cumsum(0) - counts)[answers] + (noise[:, 2] * counts[answers]).long()
        targets = super().batch("train", chosen)[0][:, None] / 255
        return (images, steps), digits, targets, unseen

    def _read(self, train: bool, download: bool = False) -> tuple[Tensor, Tensor]:
        from torchvision.datasets import MNIST  # a second of import that other tasks need not pay

        try:
            mnist = MNIST(self.root, train=train, download=download)
        except (RuntimeError, OSError, ValueError, AssertionError) as error:
            raise DataError(
                f"MNIST could not be read or downloaded ({str(error).splitlines()[0]}). Put its "
                f"four .gz files in {self.root / 'MNIST' / 'raw'}, in a folder that can be written."
            ) from error
        return mnist.data, mnist.targets


def _affine(images: Tensor, amounts: Tensor) -> Tensor:
    """Turn, scale and shift each image by its own row of `amounts`."""
    angle, scale = amounts[:, 0] * torch.pi / 18, 1 + amounts[:, 1] / 10
    cos, sin = scale * angle.cos(), scale * angle.sin()
    shift = amounts[:, 2:] * 4 / images.shape[-1]
    maps = torch.stack([cos, -sin, shift[:, 0], sin, cos, shift[:, 1]], 1).view(-1, 2, 3)
    grid = F.affine_grid(maps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)
