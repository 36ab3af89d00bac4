"""The logit shift: softmax ignores whatever is added to every class."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...rule import State
from ..action import Action, Position, uniform
from ..block import Side, members_of
from ..gauge import Gauge
from ..member import Tensors
from ..scaling import Paths

if TYPE_CHECKING:
    from ...discovery.gradient import Gradient

TOLERANCE = 1e-3  # a true gauge leaves about 1e-6 in float32, a false one above 1e-2
TINY_HEAD = 1e-4  # its largest canonical entry


def logit_shift(head: Side) -> Gauge:
    """The shift of all logits at once, e.g. `logit_shift(outputs(model.head))`."""
    return Gauge(LogitShift(members_of(head)), tuple(head))


@dataclass(frozen=True, eq=False)
class LogitShift(Action):
    """Add one vector to every row of the head, and one number to its bias.

    The canonical head is centred. The mode is its mean row, with the bias's mean beside it.
    """

    kind = "logit_shift"
    stage = 0
    is_last = True

    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        for member, row in zip(self.members, self._rows(weights, generator), strict=True):
            weights[member.slot].add_(row)

    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        return torch.cat([m.channels(grads[m.slot]).sum(1) for m in self.members], 1)

    def vertical_noise_scale(self, weights: Tensors, grads: Tensors) -> Tensor:
        return torch.stack([grads[m.slot].flatten(1).norm(dim=1) for m in self.members]).norm(dim=0)

    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        like = weights[self.members[0].slot]
        return spread * uniform((len(like), self.dimension(weights)), like, rng)

    def dimension(self, weights: Tensors) -> int:
        return sum(m.channels(weights[m.slot]).shape[2] for m in self.members)

    @classmethod
    def propose(cls, gradient: "Gradient") -> Iterator[Gauge]:
        """The last layer, if its gradient sums to zero over the classes."""
        for head in gradient.layers[-1:] if gradient.logits else ():
            if head.is_matrix and head.width == gradient.classes:
                grad = gradient.views(head.outputs()[0])[1]
                if grad.sum(0).norm() < TOLERANCE * grad.norm():
                    yield logit_shift(head.outputs())

    def centre_(self, weights: Tensors) -> None:
        for m in self.members:
            weights[m.slot].sub_(weights[m.slot].mean(m.axis + 1, keepdim=True))

    def start(self, weights: Tensors) -> State:
        return {}

    def blurs_gradients(self, weights: Tensors) -> bool:
        """Behind a tiny head the gradient is small, and the mean row's share of it cancels only to
        round-off. A rule that divides by the gradient's size would magnify that.
        """
        return bool(weights[self.members[0].slot].abs().max() < TINY_HEAD)

    def trace_forward_(self, paths: Paths) -> None:
        means = [m.channels(paths.weights[m.slot]).mean(1) for m in self.members]
        paths.traced[self] = mode = torch.cat(means, 1)
        for member, row in zip(self.members, self._rows(paths.weights, mode), strict=True):
            paths.weights[member.slot].sub_(row)

    def mode(self, paths: Paths) -> Tensor:
        return paths.traced[self]

    def hold_(self, paths: Paths, state: State) -> None:
        into_frame = paths.leaving.factors(-1, [member.slot for member in self.members])
        for m, row in zip(self.members, self._rows(paths.weights, state["mode"]), strict=True):
            for other, factor in into_frame.get(m.slot, ()):
                row = row * other.spread(factor, row.ndim)
            paths.weights[m.slot].add_(row)

    def leak(self, before: Position, after: Position) -> tuple[Tensor, Tensor]:
        head = self.members[0]
        classes = before.weights[head.slot].shape[head.axis + 1]
        vertical = classes * (after.mode - before.mode).square().sum()
        return vertical, self.squared_length(self.changes(before, after))

    def _rows(self, weights: Tensors, joined: Tensor) -> list[Tensor]:
        """Each member's part of a mode or a generator, shaped to be added to it."""
        rows = [weights[m.slot].narrow(m.axis + 1, 0, 1) for m in self.members]
        parts = joined.split([row[0].numel() for row in rows], 1)
        return [part.reshape(row.shape) for part, row in zip(parts, rows, strict=True)]
