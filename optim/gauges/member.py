"""One of the tensors that a gauge moves.

Every tensor here has a leading stack axis `n`: the same place in `n` layers of one shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Tensors = Sequence[Tensor]


class Member(NamedTuple):
    """A tensor's place in a list of them, and the axis that holds the gauge's channels."""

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

    def spread(self, values: Tensor, ndim: int) -> Tensor:
        """Per-channel `values`, [n, channels], shaped to broadcast against `ndim` axes."""
        return values.reshape(len(values), *[1] * self.axis, -1, *[1] * (ndim - self.axis - 2))

    def heads(self, tensor: Tensor, heads: int, head_dim: int) -> Tensor:
        """`tensor` as [n, heads, repeats, head_dim, columns]. Grouped queries repeat a head."""
        if self.axis:
            tensor = tensor.transpose(1, 2)
        repeats = tensor.shape[1] // (heads * head_dim)
        return tensor.reshape(len(tensor), heads, repeats, head_dim, -1)

    def join(self, heads: Tensor, like: Tensor) -> Tensor:
        """The inverse of `heads`."""
        if self.axis:
            heads = heads.unflatten(4, (like.shape[1], -1)).movedim(4, 1)
        return heads.reshape_as(like)

    def multiply(self, matrices: Tensor, heads: Tensor) -> Tensor:
        """`matrices @ heads`, laid out like the member: a transposing copy would cost more."""
        matrices = matrices.unsqueeze(2)
        return (heads.mT @ matrices.mT).mT if self.axis else matrices @ heads

    def turn(self, matrices: Tensor, tensor: Tensor) -> Tensor:
        """Each head of `tensor` times its own one of `matrices`, [n, heads, head_dim, head_dim]."""
        heads = self.heads(tensor, *matrices.shape[1:3])
        return self.join(self.multiply(matrices, heads), tensor)
