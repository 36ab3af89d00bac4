"""The base of the tasks that are held on the device."""

import hashlib

import torch
from torch import Tensor

from .errors import DataError
from .stream import Batch, Split, StreamDataModule


class TensorDataModule(StreamDataModule):
    """A task small enough to be held on the device. Subclasses fill `self.tensors`.

    Without a `test` entry the task has no test split.
    """

    tensors: dict[Split, tuple[Tensor, ...]]
    how_to_hold_out = 'Give its `tensors` a "test" entry'

    @staticmethod
    def train_count(train_fraction: float, total: int) -> int:
        """How many of `total` samples to train on, leaving neither split empty."""
        if not 0 < train_fraction < 1:
            raise DataError(f"train_fraction must lie between 0 and 1, not {train_fraction}.")
        if not 0 < (count := int(train_fraction * total)) < total:
            raise DataError(f"train_fraction {train_fraction} of {total} leaves a split empty.")
        return count

    def size(self, split: Split) -> int:
        if split == "test" and split not in self.tensors:
            return 0
        return len(self._held(split)[0])

    def batch(self, split: Split, indices: Tensor) -> Batch:
        return tuple(tensor.index_select(0, indices) for tensor in self.on(indices.device, split))

    def hash_content(self) -> str | None:
        if not getattr(self, "tensors", None):
            self._set_up_early()
        digest = hashlib.sha256()
        for split, tensors in sorted(self.tensors.items()):
            for tensor in tensors:
                digest.update(f"{split} {tensor.dtype} {list(tensor.shape)}".encode())
                values = tensor.detach().cpu().contiguous().flatten()
                # A tensor of one element counts as contiguous whatever its stride.
                digest.update(values.as_strided(values.shape, [1]).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def on(self, device: torch.device, split: Split) -> tuple[Tensor, ...]:
        """A split's tensors, which move to `device` the first time and stay there."""
        if self._held(split)[0].device != device:
            with torch.inference_mode(False):
                self.tensors = {
                    s: tuple(t.to(device) for t in ts) for s, ts in self.tensors.items()
                }
        return self._held(split)

    def _held(self, split: Split) -> tuple[Tensor, ...]:
        if split not in self.tensors:
            raise self._missing(split)
        return self.tensors[split]
