"""Per-channel scalings: a producer times c, its consumers over c ** degree."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .action import Action, Member, Tensors, uniform


@dataclass(frozen=True)
class Scale(Action):
    """The generator is `log c`, [n, channels]."""

    @cached_property
    def producers(self) -> tuple[Member, ...]:
        return tuple(member for member in self.members if member.power > 0)

    @cached_property
    def consumers(self) -> tuple[Member, ...]:
        return tuple(member for member in self.members if member.power < 0)

    @property
    def degree(self) -> int:
        """The homogeneity of what lies between the sides: 2 for squared ReLU, else 1."""
        return -self.consumers[0].power

    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        for m in self.members:
            weights[m.slot].mul_(m.spread((m.power * generator).exp(), weights[m.slot]))

    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        terms = [m.power * m.total(weights[m.slot] * grads[m.slot]) for m in self.members]
        return torch.stack(terms).sum(0)

    def cancelled(self, weights: Tensors, grads: Tensors) -> Tensor:
        terms = [(weights[m.slot] * grads[m.slot]).flatten(1).norm(dim=1) for m in self.members]
        return torch.stack(terms).norm(dim=0)

    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        like = weights[self.members[0].slot]
        noise = uniform((len(like), self.dimension(weights)), like, rng)
        # Every channel moves far: a clipped activation shows only at a large scale.
        return spread * (noise + noise.sign()) / 2

    def dimension(self, weights: Tensors) -> int:
        return weights[self.members[0].slot].shape[self.members[0].axis + 1]


@dataclass(frozen=True)
class Rescale(Scale):
    """A hidden unit's incoming row and bias against its outgoing column."""

    kind = "rescale"


@dataclass(frozen=True)
class NormScale(Scale):
    """A norm's gain and bias against that column of every layer that reads it."""

    kind = "norm_scale"


class Scaling:
    """A growing product of channel scalings, applied to the weights only once.

    Channel norms along the way come from the squared weights, at a matrix-vector product each.
    """

    def __init__(self, weights: Tensors) -> None:
        self._weights = weights
        self._squares: dict[int, Tensor] = {}
        self._logs: dict[tuple[int, int], Tensor] = {}  # (slot, axis) -> [n, channels]

    def compose(self, action: Scale, generator: Tensor) -> None:
        for slot, axis, power in action.members:
            earlier = self._logs.get((slot, axis))
            self._logs[slot, axis] = (
                power * generator if earlier is None else earlier.add(generator, alpha=power)
            )

    def log_norm(self, side: tuple[Member, ...]) -> Tensor:
        """`log |channel|` over the members of one side, as scaled so far, [n, channels]."""
        energy = self._energy(side[0])
        for member in side[1:]:
            energy = energy + self._energy(member)
        return energy.clamp_min(torch.finfo(energy.dtype).tiny).log_().mul_(0.5)

    def apply_(self, weights: Tensors, grads: Tensors = ()) -> None:
        """Scale the weights, and their gradients inversely."""
        for (slot, axis), log in self._logs.items():
            factor = Member(slot, axis).spread(log.exp(), weights[slot])
            weights[slot].mul_(factor)
            if grads:
                grads[slot].mul_(factor.reciprocal())

    def _energy(self, member: Member) -> Tensor:
        slot, axis, _ = member
        if slot not in self._squares:
            squares = self._weights[slot].square()
            self._squares[slot] = squares.flatten(3).sum(3) if squares.ndim > 3 else squares
        squares = self._squares[slot]  # [n, rows] or [n, rows, columns]
        own, other = self._logs.get((slot, axis)), self._logs.get((slot, 1 - axis))
        if other is None:
            energy = member.total(squares)
        else:
            energy = ((2 * other).exp()[:, None] @ (squares if axis else squares.mT))[:, 0]
        return energy if own is None else energy * (2 * own).exp()
