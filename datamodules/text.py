"""Next-token prediction on one file, which is mapped and never read whole."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from . import fingerprints
from .errors import DataError
from .stream import (
    HOLD_OUT_BY_FRACTION,
    Batch,
    Split,
    StreamDataModule,
    checked_test_fraction,
    seeded,
)
from .tokenizing import Tokenizer
from .tokens import TokenFile, id_dtype

MAX_VOCABULARY = 2**24
_PART_NAMES = {"train": "training", "val": "held-out", "test": "test"}


class TextFile(StreamDataModule):
    """Windows `(tokens, next tokens)`. The file's end is held out.

    An evaluation batch also holds as many training windows, so that the two losses are measured
    alike and their gap means something.

    Args:
        path: Any file, read as bytes; UTF-8 text with `tokenizer`; or token ids with `vocab_size`.
            Text, and any `.txt` file, is read without a byte-order mark and with plain line ends.
        vocab_size: The number of token ids. They are little-endian uint16, or past 65,536 uint32.
        context: Tokens in a window.
        batch_size: Windows in a step, over all devices.
        val_fraction: The share of the file that is held out.
        max_train_tokens: Train on only the first so many, for studies of over-training.
        val_windows: Validate on at most this many windows, spread evenly. Testing takes all.
        test_fraction: The share of the held-out text, at its end, to test on; the rest is for
            validation.
        tokenizer: A Hugging Face model's name or folder. A pretrained model brings its own.
        cache_dir: Where the tokenizer's ids are kept; by default in the user's cache folder.
    """

    on_device = False
    same_for_every_seed = True
    how_to_hold_out = HOLD_OUT_BY_FRACTION

    def __init__(
        self,
        path: str | None = None,
        vocab_size: int | None = None,
        context: int = 64,
        batch_size: int = 32,
        val_fraction: float = 0.1,
        max_train_tokens: int | None = None,
        val_windows: int = 1024,
        test_fraction: float = 0.0,
        tokenizer: str | None = None,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__(batch_size)
        if not (context > 0 and val_windows > 0 and 0 < val_fraction < 1):
            raise DataError("context and val_windows must be positive, and val_fraction below 1.")
        if max_train_tokens is not None and max_train_tokens < 1:
            raise DataError(f"max_train_tokens must be positive or null, not {max_train_tokens}.")
        if vocab_size is not None and not 2 <= vocab_size <= MAX_VOCABULARY:
            raise DataError(f"vocab_size must be from 2 to {MAX_VOCABULARY:,}, not {vocab_size}.")
        self.path, self.context, self._cache_dir = path, context, cache_dir
        self.tokenizer = None if tokenizer is None else Tokenizer(tokenizer)
        self._holds_ids = vocab_size is not None
        if self.tokenizer and vocab_size is None:
            vocab_size = self.tokenizer.vocab_size
        self.vocab_size = self.num_classes = vocab_size or 256
        self.eval_batch_size = max(1, min(batch_size, 2**25 // (context * self.vocab_size)))
        self._dtype = np.dtype("u1") if vocab_size is None else id_dtype(vocab_size)
        self._val_fraction, self._val_windows = val_fraction, val_windows
        self._cap = max_train_tokens
        self.test_fraction = checked_test_fraction(test_fraction)
        self._tests_on_held_out = test_fraction > 0

    def prepare_data(self) -> None:
        self.setup("fit")

    def setup(self, stage: str) -> None:
        for split, part in self._parts.items():
            if len(part) <= self.context:
                raise DataError(
                    f"{self.path} has {len(part):,} {_PART_NAMES[split]} tokens, too few for a "
                    f"context of {self.context}."
                )

    def size(self, split: Split) -> int:
        windows = self._window_count(split)
        return min(windows, self._val_windows) if split == "val" else windows

    def batch(self, split: Split, indices: Tensor) -> Batch:
        if split == "train":
            return self._windows("train", indices * self.context)
        count = self._size_or_refuse(split)
        held_out = indices * self._window_count(split) // count * self.context
        trained = indices * self.size("train") // count * self.context
        return *self._windows(split, held_out), *self._windows("train", trained)

    def train_batch(self, indices: Tensor, share: slice, step: int) -> Batch:
        """Each window is shifted at random, so that a token is met at every position."""
        shifts = torch.randint(
            self.context, indices.shape, generator=seeded(self.order_seed, step, 1)
        )
        starts = (indices * self.context + shifts) % (len(self._parts["train"]) - self.context)
        return self._windows("train", starts[share])

    def encode(self, text: str) -> list[int]:
        """A text's tokens, as the file's are made. Ids without a tokenizer are typed as numbers."""
        if self.tokenizer:
            return self.tokenizer.encode(text)
        if not self._holds_ids:
            return list(text.encode(errors="surrogateescape"))
        words = text.split()
        if not all(word.isdecimal() and int(word) < self.vocab_size for word in words):
            raise DataError(f"This data has no tokenizer: give ids below {self.vocab_size:,}.")
        return list(map(int, words))

    def decode(self, tokens: list[int]) -> str:
        if self.tokenizer:
            return self.tokenizer.decode(tokens)
        if self._holds_ids:
            return " ".join(map(str, tokens))
        return bytes(tokens).decode(errors="replace")

    def save_preprocessing(self, folder: Path) -> None:
        """Write the tokenizer, if there is one, as transformers reads it."""
        if self.tokenizer:
            self.tokenizer.save(folder)

    @classmethod
    def reopening_arguments(cls, arguments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """Those that use what `save_preprocessing` wrote."""
        return {"tokenizer": str(folder)} if (folder / "tokenizer_config.json").exists() else {}

    def hash_content(self) -> str:
        """Every token as it is read, and how many of them each split has."""
        lengths = [len(part) for part in self._parts.values()]
        return hashlib.sha256(
            f"{self._dtype.name} {lengths} {self._file.digest}".encode()
        ).hexdigest()

    def _format_1_fingerprint(self) -> Any:
        return fingerprints.of_text(self._file, self._val_fraction, self._cap)

    @cached_property
    def _file(self) -> TokenFile:
        if self.path is None:
            raise DataError("Name the file to train on, with --data.path.")
        if self.tokenizer and not self._holds_ids:
            default = user_cache_path("gaugelab", appauthor=False) / "tokens"
            folder = Path(self._cache_dir or default).expanduser()
            return self.tokenizer.cached_ids(self.path, folder)
        return TokenFile(self.path, self._dtype)

    @cached_property
    def _parts(self) -> dict[Split, np.ndarray]:
        """Each split's tokens. A window lies within one part, so splits share no token."""
        tokens = self._file.tokens
        cut = int(len(tokens) * (1 - self._val_fraction))
        end = len(tokens) - round(self.test_fraction * (len(tokens) - cut))
        parts: dict[Split, np.ndarray] = {
            "train": tokens[:cut][: self._cap],
            "val": tokens[cut:end],
        }
        if self.test_fraction:
            parts["test"] = tokens[end:]
        return parts

    def _window_count(self, split: Split) -> int:
        return (len(self._parts[split]) - 1) // self.context if split in self._parts else 0

    def _windows(self, split: Split, starts: Tensor) -> tuple[Tensor, Tensor]:
        places = starts.numpy()[:, None] + np.arange(self.context + 1)
        tokens = torch.from_numpy(self._parts[split][places].astype(np.int64))
        if (largest := int(tokens.max())) >= self.vocab_size:
            raise DataError(
                f"{self.path} has the id {largest}, but vocab_size is {self.vocab_size}."
            )
        return tokens[:, :-1], tokens[:, 1:]
