"""The base of every task: one endless stream of training batches, fixed by a seed and the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import count, starmap
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from .errors import DataError

Split = Literal["train", "val", "test"]
Batch = tuple[Any, ...]  # the model's inputs come first


def seeded(*keys: int) -> torch.Generator:
    """A CPU generator that depends on all of `keys`, and on nothing else."""
    if min(keys) < 0:
        raise DataError(f"A seed must not be negative, but is {min(keys)}.")
    return torch.Generator().manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


class StreamDataModule(LightningDataModule, ABC):
    """A task whose samples are addressed by number. Subclasses give `size` and `batch`.

    There are no epochs: they cost more than the steps of a small task. Batch `t` is the next
    `batch_size` samples of an endless run of shuffles, so a resumed run needs only its step. Ranks
    divide each batch without padding, so their number changes no sample and no metric.

    Args:
        batch_size: Samples in a step, over all devices together. None takes the whole split.
    """

    eval_batch_size = 4096
    on_device = True  # else batches are made on the CPU, and Lightning moves them

    def __init__(self, batch_size: int | None) -> None:
        super().__init__()
        if batch_size is not None and batch_size < 1:
            raise DataError(f"batch_size must be positive or null, not {batch_size}.")
        self.batch_size = batch_size
        self.order_seed = torch.initial_seed()

    @abstractmethod
    def size(self, split: Split) -> int:
        """The number of samples in a split."""

    @abstractmethod
    def batch(self, split: Split, indices: Tensor) -> Batch:
        """Those samples of a split, on the device of `indices`."""

    def train_batch(self, indices: Tensor, share: slice, step: int) -> Batch:
        """This rank's `share` of a step's samples. Override it to draw more, using `step`."""
        return self.batch("train", indices[share])

    def load(
        self, make: Callable[..., Batch], requests: Iterable[tuple[Any, ...]]
    ) -> Iterator[Batch]:
        """`make(*request)` for each request, in order. Override it to use workers."""
        return starmap(make, requests)

    def fingerprint(self) -> Any:
        """Plain values that tell whether the files behind a run are still the same data."""
        return None

    def split(self, split: Split) -> Batch:
        """A whole split as one batch."""
        return self.batch(split, torch.arange(self.size(split), device=self.device))

    def probe_inputs(self, size: int) -> Any:
        """The same `size` training inputs on every call and every rank, for measurements."""
        indices = torch.randperm(self.size("train"), generator=seeded(0))[:size]
        return self.batch("train", indices.to(self.device))[0]

    @property
    def device(self) -> torch.device:
        if self.trainer and self.on_device:
            return self.trainer.strategy.root_device
        return torch.device("cpu")

    def train_dataloader(self) -> "Batches":
        if self.trainer:
            self.order_seed = self.trainer.strategy.broadcast(self.order_seed)
        total = self.size("train")
        size = min(total, self.batch_size or total)
        share = self._share(size, "a training batch")
        return Batches(lambda: self.load(self.train_batch, self._requests(total, size, share)))

    def val_dataloader(self) -> "Batches":
        return self._eval_batches("val")

    def test_dataloader(self) -> "Batches":
        return self._eval_batches("test")

    def predict_dataloader(self) -> "Batches":
        return self._eval_batches("test")

    def state_dict(self) -> dict[str, Any]:
        return {"order_seed": self.order_seed, "fingerprint": self.fingerprint()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["fingerprint"] != self.fingerprint():
            raise DataError(
                "This is not the data that the run was trained on: its contents differ."
            )
        self.order_seed = state_dict["order_seed"]

    def __str__(self) -> str:
        return type(self).__name__  # Lightning's would build every loader to describe it

    def _requests(self, total: int, size: int, share: slice) -> Iterator[tuple[Tensor, slice, int]]:
        trainer = self.trainer
        first = trainer.global_step * trainer.accumulate_grad_batches if trainer else 0
        epoch, used = divmod(first * size, total)
        shuffles = (self._shuffle(total, size, number) for number in count(epoch))
        waiting = next(shuffles)[used:]
        for step in count(first):
            if len(waiting) < size:
                waiting = torch.cat([waiting, next(shuffles)])
            indices, waiting = waiting[:size], waiting[size:]
            yield indices.clone(), share, step  # a view would take the whole shuffle to a worker

    def _shuffle(self, total: int, size: int, epoch: int) -> Tensor:
        if size == total:
            return torch.arange(total, device=self.device)
        return torch.randperm(total, generator=seeded(self.order_seed, epoch)).to(self.device)

    def _eval_batches(self, split: Split) -> "Sized":
        total = self.size(split)
        mine = torch.arange(total, device=self.device)[self._share(total, f"the {split} split")]
        # Every rank takes the same number of batches, in case the model synchronises buffers.
        chunks = mine.tensor_split(-(-(total // self._ranks[1]) // self.eval_batch_size))
        return Sized(lambda: self.load(self.batch, [(split, c) for c in chunks]), len(chunks))

    @property
    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _share(self, size: int, what: str) -> slice:
        rank, ranks = self._ranks
        if size < ranks:
            raise DataError(f"{ranks} devices cannot share {what} of {size} samples.")
        return slice(size * rank // ranks, size * (rank + 1) // ranks)


class Batches:
    """A loader that starts afresh at each `iter`."""

    def __init__(self, start: Callable[[], Iterator[Batch]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Batch]:
        return self._start()


class Sized(Batches):
    def __init__(self, start: Callable[[], Iterator[Batch]], length: int) -> None:
        super().__init__(start)
        self._length = length

    def __len__(self) -> int:
        return self._length


class TensorDataModule(StreamDataModule):
    """A task small enough to be held on the device. Subclasses fill `self.tensors`.

    Without a `test` entry the validation split serves as the test split too.
    """

    tensors: dict[Split, tuple[Tensor, ...]]

    @staticmethod
    def train_count(train_fraction: float, total: int) -> int:
        """How many of `total` samples to train on, leaving neither split empty."""
        if not 0 < train_fraction < 1:
            raise DataError(f"train_fraction must lie between 0 and 1, not {train_fraction}.")
        if not 0 < (count := int(train_fraction * total)) < total:
            raise DataError(f"train_fraction {train_fraction} of {total} leaves a split empty.")
        return count

    def size(self, split: Split) -> int:
        return len(self._held(split)[0])

    def batch(self, split: Split, indices: Tensor) -> Batch:
        return tuple(tensor.index_select(0, indices) for tensor in self.on(indices.device, split))

    def on(self, device: torch.device, split: Split) -> tuple[Tensor, ...]:
        """A split's tensors, which move to `device` the first time and stay there."""
        if self._held(split)[0].device != device:
            with torch.inference_mode(False):
                self.tensors = {
                    s: tuple(t.to(device) for t in ts) for s, ts in self.tensors.items()
                }
        return self._held(split)

    def _held(self, split: Split) -> tuple[Tensor, ...]:
        return self.tensors.get(split, self.tensors["val"])
