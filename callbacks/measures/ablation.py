"""Which rows of its input a classifier depends on."""

from collections.abc import Callable

import torch
from torch import Tensor


def ablation_counts(classify: Callable[[Tensor], Tensor], rows: Tensor, targets: Tensor) -> Tensor:
    """How many samples are classified rightly as they are, and with each row ablated.

    Args:
        classify: Rows to logits.
        rows: [batch, rows, features].
        targets: [batch].

    Returns:
        [3, rows]: untouched; that row zeroed; that row swapped for the previous sample's. A zero
        row is off the unit circle, so it can cost accuracy even where the row is not used.
    """

    def correct(ablated: Tensor) -> Tensor:
        return (classify(ablated).argmax(-1) == targets).sum()

    counts = [correct(rows).expand(rows.shape[1])]
    masks = torch.eye(rows.shape[1], dtype=torch.bool, device=rows.device)[..., None]
    for replacement in (torch.zeros_like(rows), rows.roll(1, 0)):
        counts.append(
            torch.stack([correct(torch.where(mask, replacement, rows)) for mask in masks])
        )
    return torch.stack(counts)
