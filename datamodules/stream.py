"""The base of every task: one endless stream of training batches, fixed by a seed and the step."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import count, starmap
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from .errors import DataError

Split = Literal["train", "val", "test"]
Batch = tuple[Any, ...]  # the model's inputs come first

# The attributes of a data module that the command passes to the model's constructor, each under
# its own name, where the data has it and the model takes it.
MODEL_ARGUMENTS = (
    "vocab_size",
    "context",
    "num_classes",
    "features",
    "outputs",
    "seen",
    "unseen",
    "image_size",
)


def seeded(*keys: int) -> torch.Generator:
    """A CPU generator that depends on all of `keys`, and on nothing else."""
    if min(keys) < 0:
        raise DataError(f"A seed must not be negative, but is {min(keys)}.")
    return torch.Generator().manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`, without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def checked_test_fraction(test_fraction: float) -> float:
    if not 0 <= test_fraction < 1:
        raise DataError(
            "test_fraction is a share of the held-out data, and must be at least 0 and below 1, "
            f"not {test_fraction}."
        )
    return test_fraction


def count_for_test(test_fraction: float, held_out: int, what: str = "pairs") -> int:
    """How many of the `held_out` samples to test on, leaving neither split empty."""
    count = round(checked_test_fraction(test_fraction) * held_out)
    if test_fraction and not 0 < count < held_out:
        raise DataError(
            f"test_fraction {test_fraction} of {held_out} held-out {what} leaves a split empty."
        )
    return count


HOLD_OUT_BY_FRACTION = (
    "Train with --data.test_fraction=0.5 to keep half of the held-out data for it"
)


class StreamDataModule(LightningDataModule, ABC):
    """A task whose samples are addressed by number. Subclasses give `size` and `batch`.

    There are no epochs: they cost more than the steps of a small task. Batch `t` is the next
    `batch_size` samples of an endless run of shuffles, so a resumed run needs only its step. Ranks
    divide each batch without padding, so their number changes no sample and no metric.

    Args:
        batch_size: Samples in a step, over all devices together. None takes the whole split.

    Attributes:
        same_for_every_seed: The run's seed cannot change the content, so runs that differ only in
            their seeds must have one content hash.
        how_to_hold_out: What a user who asks for a missing test split is told to do.
    """

    eval_batch_size = 4096
    on_device = True  # else batches are made on the CPU, and Lightning moves them
    same_for_every_seed = False
    how_to_hold_out = "Define one in its `size` and `batch`"
    _tests_on_held_out = False  # `test_fraction` has made part of the validation split a test split

    def __init__(self, batch_size: int | None) -> None:
        super().__init__()
        if batch_size is not None and batch_size < 1:
            raise DataError(f"batch_size must be positive or null, not {batch_size}.")
        self.batch_size = batch_size
        self.order_seed = torch.initial_seed()

    @abstractmethod
    def size(self, split: Split) -> int:
        """The number of samples in a split. A task without a test split gives 0 for it."""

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

    def content_hash(self) -> str | None:
        """The SHA-256 of the data, whatever its location, its file times and the machine.

        It needs no `setup`, and is computed once. None means that the settings fix the data.
        """
        return self._content_hash

    def hash_content(self) -> str | None:
        """Compute `content_hash`. Override it in a task that reads files."""
        fingerprint = self._format_1_fingerprint()
        return (
            None if fingerprint is None else hashlib.sha256(repr(fingerprint).encode()).hexdigest()
        )

    def batches_per_epoch(self) -> float:
        """The number of batches in one pass over the training split. It needs `setup`."""
        return self.size("train") / self._train_batch_size

    def split(self, split: Split) -> Batch:
        """A whole split as one batch."""
        return self.batch(split, torch.arange(self._size_or_refuse(split), device=self.device))

    def probe_inputs(self, size: int) -> Any:
        """The same `size` training inputs on every call and every rank, for measurements."""
        indices = torch.randperm(self.size("train"), generator=seeded(0))[:size]
        batch = self.batch("train", indices.to(self.device))
        return batch if isinstance(batch, Mapping) else batch[0]

    @property
    def device(self) -> torch.device:
        if self.trainer and self.on_device:
            return self.trainer.strategy.root_device
        return torch.device("cpu")

    @property
    def share_weight(self) -> float:
        """This rank's samples in a training batch, over the mean of that among the ranks."""
        share = self._share(self._train_batch_size, "a training batch")
        return (share.stop - share.start) * self._ranks[1] / self._train_batch_size

    def train_dataloader(self) -> "Batches":
        if trainer := self.trainer:
            if (trainer.max_epochs or -1) > 0 and isinstance(trainer.limit_train_batches, float):
                raise DataError(
                    f"{self} is one stream of steps, so max_epochs would never be reached. Give "
                    "the Trainer max_steps: a pass over the data is `batches_per_epoch()` batches."
                )
            self.order_seed = trainer.strategy.broadcast(self.order_seed)
        total, size = self.size("train"), self._train_batch_size
        share = self._share(size, "a training batch")
        return Batches(lambda: self.load(self.train_batch, self._requests(total, size, share)))

    def val_dataloader(self) -> "Batches":
        return self._eval_batches("val")

    def test_dataloader(self) -> "Batches":
        batches = self._eval_batches("test")
        # A `batch` that only asks whether the split is "train" serves validation data here.
        if not self._tests_on_held_out and self._test_repeats_validation():
            raise DataError(
                f"The test split of {self} is its validation split. Hold out other samples, or "
                "score these with `gaugelab validate`."
            )
        return batches

    def predict_dataloader(self) -> "Batches":
        return self._eval_batches("test" if self.size("test") else "val")

    def state_dict(self) -> dict[str, Any]:
        return {
            "order_seed": self.order_seed,
            "content_hash": self.content_hash(),
            "same_for_every_seed": self.same_for_every_seed,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up a run's order of samples, unless its data was other data. It needs no `setup`."""
        refusal = "This is not the data that the run was trained on"
        if "content_hash" in state_dict:
            saved, found = state_dict["content_hash"], self.content_hash()
        elif self._tests_on_held_out:  # format 1 had no such setting
            raise DataError(f"{refusal}: the run validated on what test_fraction now holds out.")
        else:
            saved, found = state_dict["fingerprint"], self._format_1_fingerprint()
        if saved != found:
            raise DataError(f"{refusal}: its contents, or their division into splits, differ.")
        self.order_seed = state_dict["order_seed"]

    def __str__(self) -> str:
        return type(self).__name__  # Lightning's would build every loader to describe it

    @cached_property
    def _content_hash(self) -> str | None:
        return self.hash_content()

    def _format_1_fingerprint(self) -> Any:
        """What checkpoints of format 1 hold. A user's class may still define `fingerprint`."""
        if (fingerprint := getattr(self, "fingerprint", None)) is None:
            return None
        self._set_up_early()
        return fingerprint()

    def _set_up_early(self) -> None:
        """Load the data ahead of Lightning's own calls, without using up random numbers."""
        with isolate_rng(include_cuda=False):
            self.prepare_data()
            self.setup("fit")

    @property
    def _train_batch_size(self) -> int:
        total = self.size("train")
        return min(total, self.batch_size or total)

    def _size_or_refuse(self, split: Split) -> int:
        if not (size := self.size(split)):
            raise self._missing(split)
        return size

    def _test_repeats_validation(self) -> bool:
        if self.size("test") != self.size("val"):
            return False
        for indices in torch.arange(self.size("val"), device=self.device).split(32):
            test, val = self.batch("test", indices), self.batch("val", indices)
            try:
                torch.testing.assert_close(test, val, rtol=0, atol=0, equal_nan=True)
            except (AssertionError, TypeError):  # the second, for what is not made of tensors
                return False
        return True

    def _missing(self, split: Split) -> DataError:
        if split != "test":
            return DataError(f"{self} has no {split} split.")
        return DataError(
            f"{self} has no test split. {self.how_to_hold_out}, or score the validation split "
            "with `gaugelab validate`."
        )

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
        return send(torch.randperm(total, generator=seeded(self.order_seed, epoch)), self.device)

    def _eval_batches(self, split: Split) -> "SizedBatches":
        total = self._size_or_refuse(split)
        mine = torch.arange(total, device=self.device)[self._share(total, f"the {split} split")]
        # Every rank takes the same number of batches, in case the model synchronises buffers.
        chunks = mine.tensor_split(-(-(total // self._ranks[1]) // self.eval_batch_size))
        requests = [(split, chunk) for chunk in chunks]
        return SizedBatches(lambda: self.load(self.batch, requests), len(requests))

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


class SizedBatches(Batches):
    def __init__(self, start: Callable[[], Iterator[Batch]], length: int) -> None:
        super().__init__(start)
        self._length = length

    def __len__(self) -> int:
        return self._length
