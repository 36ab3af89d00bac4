"""How much each rank's mean loss counts. DDP averages over ranks, whose shares may be uneven."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .dict_batches import IGNORED


def batch_weight(trainer: Trainer, batch: Any, shifted: bool) -> Tensor | float:
    """This rank's samples, or a dict batch's labels, over the mean of that among the ranks.

    Data that divides its own batches knows that as its `share_weight`. Otherwise the ranks
    exchange their counts, before the forward pass and without the host's waiting for them.
    If the labels are `shifted`, no position predicts the first.
    """
    if isinstance(batch, Mapping) and "labels" in batch:
        counted = batch["labels"][..., int(shifted) :] != IGNORED
        return relative_count(counted.sum(dtype=torch.float64))
    if (known := getattr(getattr(trainer, "datamodule", None), "share_weight", None)) is not None:
        return known
    first = next(leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
    return relative_count(first.new_full((), len(first), dtype=torch.float64))


def relative_count(count: Tensor) -> Tensor:
    """This rank's count over the mean of all ranks' counts."""
    dist.all_reduce(total := count.clone())
    return count * dist.get_world_size() / total
