"""The table of a binary operation, with a share of its entries held out."""

import torch

from .errors import DataError
from .operations import OPERATIONS, Operation
from .stream import HOLD_OUT_BY_FRACTION, count_for_test, seeded
from .tensors import TensorDataModule

MAX_MODULUS = 4096  # the table then takes 0.5 GB


class ModularTable(TensorDataModule):
    """Tokens `[a, b, =]` and the answer. A residue is its own token, and `=` is the modulus.

    Args:
        modulus: From 2 to 4,096. The operations on S5 have 120 elements and do not use it.
        operation: A name such as `add` or `mul`, or an `Operation` of your own.
        train_fraction: The share of pairs to train on; the rest are held out.
        batch_size: Pairs in a step, over all devices. None is the full batch.
        split_seed: Decides which pairs are held out, whatever the run's seed.
        test_fraction: The share of the held-out pairs to test on; the rest are for validation.
    """

    context = 3
    same_for_every_seed = True
    how_to_hold_out = HOLD_OUT_BY_FRACTION

    def __init__(
        self,
        modulus: int = 113,
        operation: Operation | str = "mul",
        train_fraction: float = 0.3,
        batch_size: int | None = None,
        split_seed: int = 0,
        test_fraction: float = 0.0,
    ) -> None:
        super().__init__(batch_size)
        if isinstance(operation, str):
            if operation not in OPERATIONS:
                raise DataError(f"Unknown operation {operation!r}: try {', '.join(OPERATIONS)}.")
            operation = OPERATIONS[operation]
        if not 2 <= modulus <= MAX_MODULUS:
            raise DataError(f"modulus must be from 2 to {MAX_MODULUS}, not {modulus}.")
        if (order := operation.count_elements(modulus)) and order > MAX_MODULUS:
            raise DataError(f"This table has {order:,} elements, and the limit is {MAX_MODULUS:,}.")

        self.modulus = None if order else modulus
        self.group = operation.group
        self.num_classes = order or modulus
        self.vocab_size = self.num_classes + 1

        a, b = torch.cartesian_prod(*operation.operands(self.num_classes)).T
        cut = self.train_count(train_fraction, len(a))
        answers = operation.answer(a, b, self.num_classes)
        if answers.shape != a.shape or answers.dtype != torch.long:
            raise DataError(f"{type(operation).__name__}.answer must give one int64 for each pair.")
        tokens = torch.stack([a, b, torch.full_like(a, self.num_classes)], 1)
        answers = answers % self.num_classes
        shuffle = torch.randperm(len(a), generator=seeded(split_seed))
        self._tests_on_held_out = test_fraction > 0
        end = len(a) - count_for_test(test_fraction, len(a) - cut)
        self.tensors = {
            "train": (tokens[shuffle[:cut]], answers[shuffle[:cut]]),
            "val": (tokens[shuffle[cut:end]], answers[shuffle[cut:end]]),
        }
        if test_fraction:
            self.tensors["test"] = tokens[shuffle[end:]], answers[shuffle[end:]]
