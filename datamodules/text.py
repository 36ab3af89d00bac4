"""Next-token prediction on one file, which is mapped and never read whole."""

import codecs
import re
import zlib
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
            A `.txt` file is read without a byte-order mark, and with plain line ends.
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
        if max_train_tokens is not None and max_train_tokens < 1:
            raise DataError(f"max_train_tokens must be positive or null, not {max_train_tokens}.")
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
        if self.path.lower().endswith(".txt") and self._dtype.itemsize == 1:
            tokens = _as_saved_anywhere(tokens, self.path)
        cut = int(len(tokens) * (1 - self._val_fraction))
        self._parts = {"training": tokens[:cut][: self._cap], "held-out": tokens[cut:]}
        for name, part in self._parts.items():
            if len(part) <= self.context:
                raise DataError(
                    f"{self.path} has {len(part):,} {name} tokens, too few for a context of "
                    f"{self.context}."
                )

    def size(self, split: Split) -> int:
        windows = (
            len(self._parts["training" if split == "train" else "held-out"]) - 1
        ) // self.context
        return min(windows, self._val_windows) if split == "val" else windows

    def batch(self, split: Split, indices: Tensor) -> Batch:
        if split == "train":
            return self._windows("training", indices * self.context)
        count = self.size(split)
        held_out = indices * self.size("test") // count * self.context
        trained = indices * self.size("train") // count * self.context
        return *self._windows("held-out", held_out), *self._windows("training", trained)

    def train_batch(self, indices: Tensor, share: slice, step: int) -> Batch:
        """Each window is shifted at random, so that a token is met at every position."""
        shifts = torch.randint(
            self.context, indices.shape, generator=seeded(self.order_seed, step, 1)
        )
        starts = (indices * self.context + shifts) % (len(self._parts["training"]) - self.context)
        return self._windows("training", starts[share])

    def fingerprint(self) -> Any:
        samples = (part[:: max(1, len(part) // 1000)] for part in self._parts.values())
        sizes = [len(part) for part in self._parts.values()]
        return sizes + [zlib.crc32(sample.tobytes()) for sample in samples]

    def _windows(self, part: str, starts: Tensor) -> tuple[Tensor, Tensor]:
        places = starts.numpy()[:, None] + np.arange(self.context + 1)
        tokens = torch.from_numpy(self._parts[part][places].astype(np.int64))
        if (largest := int(tokens.max())) >= self.vocab_size:
            raise DataError(
                f"{self.path} has the id {largest}, but vocab_size is {self.vocab_size}."
            )
        return tokens[:, :-1], tokens[:, 1:]


def _as_saved_anywhere(text: np.ndarray, path: str) -> np.ndarray:
    """`text` as it would be had Unix saved it. Only a file that Windows saved is read whole."""
    start = text[: 2**16].tobytes()
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{path} is UTF-16 text. Save it as UTF-8.")
    if not start.startswith(codecs.BOM_UTF8) and b"\r" not in start:
        return text
    return np.frombuffer(
        re.sub(rb"\r\n?", b"\n", text.tobytes().removeprefix(codecs.BOM_UTF8)), "u1"
    )
