"""Transitive inference: learn which of two neighbours is greater, then compare any two."""

import torch

from .errors import DataError
from .stream import HOLD_OUT_BY_FRACTION, count_for_test, seeded
from .tensors import TensorDataModule

MAX_ITEMS = 1000


class OrdinalPairs(TensorDataModule):
    """Batches `([a, b], a > b, interior)`: adjacent pairs to train on, all others held out.

    A pair is `interior` if it has neither end item. Those two alone settle most other pairs.

    Args:
        num_items: From 5 to 1,000.
        batch_size: Pairs in a step, over all devices. None is the full batch.
        split_seed: Decides the hidden order and the test pairs; by default the run's seed does.
        test_fraction: The share of the held-out pairs to test on; the rest are for validation.
            `[a, b]` and `[b, a]` state one fact, so they stay together. Interior pairs are
            divided in the same proportion.

    Attributes:
        ranks: Each token's place in the hidden order.
    """

    context = 2
    num_classes = 2
    how_to_hold_out = HOLD_OUT_BY_FRACTION

    def __init__(
        self,
        num_items: int = 15,
        batch_size: int | None = None,
        split_seed: int | None = None,
        test_fraction: float = 0.0,
    ) -> None:
        super().__init__(batch_size)
        if not 5 <= num_items <= MAX_ITEMS:
            raise DataError(f"num_items must be from 5 to {MAX_ITEMS:,}, not {num_items}.")
        self.vocab_size = num_items
        self.same_for_every_seed = split_seed is not None
        self._tests_on_held_out = test_fraction > 0
        rng = seeded(self.order_seed if split_seed is None else split_seed)
        self.ranks = torch.randperm(num_items, generator=rng)

        pairs = torch.cartesian_prod(torch.arange(num_items), torch.arange(num_items))
        ranks = self.ranks[pairs]
        gap = ranks[:, 0] - ranks[:, 1]
        interior = ((ranks > 0) & (ranks < num_items - 1)).all(1)
        columns = (pairs, (gap > 0).long(), interior)

        tested = torch.zeros(len(pairs), dtype=torch.bool)
        for what, kind in (("interior pairs", interior), ("pairs with an end item", ~interior)):
            distant = pairs[(gap > 1) & kind]  # each pair once, with the greater item first
            count = count_for_test(test_fraction, len(distant), what)
            a, b = distant[torch.randperm(len(distant), generator=rng)[:count]].T
            tested[a * num_items + b] = tested[b * num_items + a] = True
        self.tensors = {
            "train": tuple(column[gap.abs() == 1] for column in columns),
            "val": tuple(column[(gap.abs() > 1) & ~tested] for column in columns),
        }
        if test_fraction:
            self.tensors["test"] = tuple(column[tested] for column in columns)
