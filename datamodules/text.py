"""Next-token prediction on one file, which is mapped and never read whole."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .stream import Batch, Split, StreamDataModule, seeded


class TextFile(StreamDataModule):
    """Windows `(tokens, next tokens)`. The file's end is held out, for validation and testing.

    An evaluation batch also holds as many training windows, so that the two losses are measured
    alike and their gap means something.

    Args:
        path: Any file, read as bytes; or with `vocab_size`, token ids as little-endian uint16.
        vocab_size: The number of token ids, at most 65,536.
        context: Tokens in a window.
        batch_size: Windows in a step, over all devices.
        val_fraction: The share of the file that is held out.
        max_train_tokens: Train on only the first so many, for studies of over-training.
        val_windows: Validate on at most this many windows, spread evenly. Testing takes all.
    """

    on_device = False

    def __init__(
        self,
        path: str | None = None,
        vocab_size: int | None = None,
        context: int = 64,
        batch_size: int = 32,
        val_fraction: float = 0.1,
        max_train_tokens: int | None = None,
        val_windows: int = 1024,
    ) -> None:
        super().__init__(batch_size)
        if not (context > 0 and val_windows > 0 and 0 < val_fraction < 1):
            raise DataError("context and val_windows must be positive, and val_fraction below 1.")
        if vocab_size is not None and not 2 <= vocab_size <= 2**16:
            raise DataError(f"vocab_size must be from 2 to 65,536, not {vocab_size}.")
        self.path, self.context = path, context
        self.vocab_size = self.num_classes = vocab_size or 256
        self.eval_batch_size = max(1, min(batch_size, 2**25 // (context * self.vocab_size)))
        self._dtype = np.dtype("u1" if vocab_size is None else "<u2")
        self._val_fraction, self._val_windows = val_fraction, val_windows
        self._cap = max_train_tokens

    def prepare_data(self) -> None:
        self.setup("fit")

    def setup(self, stage: str) -> None:
        if self.path is None:
            raise DataError("Name the file to train on, with --data.path.")
        try:
            tokens = np.memmap(Path(self.path).expanduser(), self._dtype, mode="r")
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {self.path} as {self._dtype.name}: {error}.") from error
        cut = int(len(tokens) * (1 - self._val_fraction))
        self._parts = {
            "train": tokens[:cut][: self._cap and max(0, self._cap)],
            "held out": tokens[cut:],
        }
        for name, part in self._parts.items():
            if len(part) <= self.context:
                raise DataError(
                    f"{self.path} leaves {len(part):,} tokens {name.replace('train', 'to train on')}, "
                    f"too few for a context of {self.context}."
                )

    def size(self, split: Split) -> int:
        windows = (
            len(self._parts["train" if split == "train" else "held out"]) - 1
        ) // self.context
        return min(windows, self._val_windows) if split == "val" else windows

    def batch(self, split: Split, indices: Tensor) -> Batch:
        if split == "train":
            return self._windows("train", indices * self.context)
        count = self.size(split)
        held_out = indices * self.size("test") // count * self.context
        trained = indices * self.size("train") // count * self.context
        return *self._windows("held out", held_out), *self._windows("train", trained)

    def train_batch(self, indices: Tensor, share: slice, step: int) -> Batch:
        """Each window is shifted at random, so that a token is met at every position."""
        shifts = torch.randint(
            self.context, indices.shape, generator=seeded(self.order_seed, step, 1)
        )
        starts = (indices * self.context + shifts) % (len(self._parts["train"]) - self.context)
        return self._windows("train", starts[share])

    def fingerprint(self) -> Any:
        return [len(part) for part in self._parts.values()]

    def _windows(self, part: str, starts: Tensor) -> tuple[Tensor, Tensor]:
        places = starts.numpy()[:, None] + np.arange(self.context + 1)
        tokens = torch.from_numpy(self._parts[part][places].astype(np.int64))
        if (largest := int(tokens.max())) >= self.vocab_size:
            raise DataError(
                f"{self.path} has the id {largest}, but vocab_size is {self.vocab_size}."
            )
        return tokens[:, :-1], tokens[:, 1:]
