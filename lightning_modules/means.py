"""Means of per-sample scores, over batches and over ranks."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

# By name, one value for each sample. The entry `counted`, if any, masks those of its shape.
Scores = dict[str, Tensor]


def count_of(scores: Scores, name: str) -> Tensor:
    """How many of a score's values count, in float64 on their device."""
    if (mask := _mask(scores, name)) is not None:
        return mask.sum(dtype=torch.float64)
    return scores[name].new_full((), scores[name].numel(), dtype=torch.float64)


def mean_of(scores: Scores, name: str) -> Tensor:
    """Zero if no value counts, as can happen on one rank."""
    values, mask = scores[name], _mask(scores, name)
    if mask is None:
        return values.mean() if values.numel() else values.sum()
    return values.where(mask, 0).sum() / mask.sum().clamp_min(1)


def _mask(scores: Scores, name: str) -> Tensor | None:
    mask = scores.get("counted")
    return mask if mask is not None and mask.shape == scores[name].shape else None


class Means:
    """Float64 running means by name. Every sample has the same weight, whatever its batch.

    They stay on the device until they are taken, and then cross to the host all at once.
    """

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}  # a sum and a count

    def add(self, scores: Scores) -> None:
        for name in (name for name in scores if name != "counted"):
            values, mask = scores[name].detach().double(), _mask(scores, name)
            total = (values if mask is None else values.where(mask, 0)).sum()
            pair = torch.stack([total, count_of(scores, name)])
            self._totals[name] = self._totals[name] + pair if name in self._totals else pair

    def take(
        self, across_ranks: bool, beside: Mapping[str, Tensor] | None = None
    ) -> dict[str, float]:
        """The means of what has been added, which is then forgotten.

        Args:
            across_ranks: Whether to take in the other ranks', which must make the same call.
            beside: More scalars on the device to bring along, as they are on this rank.
        """
        taken, self._totals, beside = self._totals, {}, beside or {}
        if not taken:
            return {}
        totals = torch.stack(list(taken.values()))
        if across_ranks:
            dist.all_reduce(totals)
        means = totals[:, 0] / totals[:, 1]
        values = torch.cat([means, *(value.double().reshape(1) for value in beside.values())])
        return dict(zip([*taken, *beside], values.tolist(), strict=True))
