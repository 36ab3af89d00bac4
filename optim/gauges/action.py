"""How a group acts on a list of tensors.

Every tensor here has a leading stack axis `n`: the same place in `n` layers of one shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["logit_shift", "rescale", "norm_scale", "rotation", "rope_rotation"]
Tensors = Sequence[Tensor]


class Member(NamedTuple):
    """One tensor that a gauge moves, and the axis that holds the gauge's channels."""

    slot: int
    axis: int
    power: int = 1  # a scale gauge multiplies this member by c ** power

    def channels(self, tensor: Tensor) -> Tensor:
        """`tensor` as [n, channels, everything else]."""
        return tensor.movedim(self.axis + 1, 1).unsqueeze(-1).flatten(2)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of `tensor` over each channel, [n, channels]."""
        others = [axis for axis in range(1, tensor.ndim) if axis != self.axis + 1]
        return tensor.sum(others) if others else tensor

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        """Per-channel `values`, [n, channels], shaped to broadcast against `like`."""
        trailing = like.ndim - self.axis - 2
        return values.reshape(len(values), *[1] * self.axis, -1, *[1] * trailing)


@dataclass(frozen=True)
class Action(ABC):
    """A gauge with its parameters left out, so that equal layers can share one computation.

    A *generator* is a tensor of coordinates along the orbit: an element of the Lie algebra.
    """

    kind: ClassVar[Kind]
    members: tuple[Member, ...]

    @abstractmethod
    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        """Apply the group element `exp(generator)`."""

    @abstractmethod
    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        """The gradient with respect to the generator: zero for a loss that has the symmetry."""

    @abstractmethod
    def cancelled(self, weights: Tensors, grads: Tensors) -> Tensor:
        """The size, [n], that `vertical` would have if its terms had random signs."""

    @abstractmethod
    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        """A generator whose scales and shifts reach `spread`; rotations go anywhere."""

    @abstractmethod
    def dimension(self, weights: Tensors) -> int:
        """The dimension of the orbit."""

    def residual(self, weights: Tensors, grads: Tensors) -> Tensor:
        """How far the loss is from symmetric, [n]: round-off if it is, about 1 if it is not."""
        size = self.vertical(weights, grads).flatten(1).norm(dim=1)
        return size / self.cancelled(weights, grads).clamp_min(torch.finfo(size.dtype).tiny)


def uniform(shape: Sequence[int], like: Tensor, rng: torch.Generator | None) -> Tensor:
    """Uniform on [-1, 1], drawn on the CPU so that a seed means the same on every device."""
    return (2 * torch.rand(*shape, generator=rng, dtype=torch.float64) - 1).to(like)
