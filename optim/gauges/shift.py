"""The logit shift: softmax ignores whatever is added to every class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .action import Action, Tensors, uniform


@dataclass(frozen=True)
class LogitShift(Action):
    """Add one vector to every row of the head, and one number to its bias."""

    kind = "logit_shift"

    def mean_row(self, weights: Tensors) -> Tensor:
        """The mode: every member's mean over classes, side by side, [n, width + 1]."""
        return torch.cat([m.channels(weights[m.slot]).mean(1) for m in self.members], 1)

    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        means = [weights[m.slot].narrow(m.axis + 1, 0, 1) for m in self.members]
        rows = generator.split([mean[0].numel() for mean in means], 1)
        for member, mean, row in zip(self.members, means, rows, strict=True):
            weights[member.slot].add_(row.view(mean.shape))

    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        return torch.cat([m.channels(grads[m.slot]).sum(1) for m in self.members], 1)

    def cancelled(self, weights: Tensors, grads: Tensors) -> Tensor:
        return torch.stack([grads[m.slot].flatten(1).norm(dim=1) for m in self.members]).norm(dim=0)

    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        mode = self.mean_row(weights)
        return spread * uniform(mode.shape, mode, rng)

    def dimension(self, weights: Tensors) -> int:
        return sum(m.channels(weights[m.slot]).shape[2] for m in self.members)
