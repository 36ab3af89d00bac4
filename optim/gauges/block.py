"""The parts of parameters that gauges act on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    """Entries `start:stop` of an axis, or of each of its `groups` equal parts.

    The keys of a fused QKV projection are `Cut(width, 2 * width)`. Where the projection holds
    q, k and v head by head, they are `Cut(head_dim, 2 * head_dim, groups=heads)`.
    """

    start: int
    stop: int
    groups: int = 1


@dataclass(frozen=True, eq=False)
class Block:
    """A parameter, or a `cut` of it, whose channels lie along `axis` (0 or 1).

    `offset` is what the model adds to the parameter before using it: 1 for `(1 + gain)` norms.
    """

    parameter: Tensor
    axis: int = 0
    cut: Cut | None = None
    offset: float = 0.0

    @property
    def channels(self) -> int:
        if self.cut is None:
            return self.parameter.shape[self.axis]
        return self.cut.groups * (self.cut.stop - self.cut.start)

    @property
    def size(self) -> int:
        if self.cut is None:
            return self.parameter.numel()
        return self.parameter.numel() // self.parameter.shape[self.axis] * self.channels

    @property
    def is_plain(self) -> bool:
        """Whether `read` would only copy the parameter."""
        return self.cut is None and not self.offset and self.parameter.element_size() >= 4

    @property
    def span(self) -> str:
        """The cut in index notation, such as `[:, 64:128]`; empty for a whole parameter."""
        if self.cut is None:
            return ""
        repeated = f" x{self.cut.groups}" if self.cut.groups > 1 else ""
        return f"[{':, ' * self.axis}{self.cut.start}:{self.cut.stop}{repeated}]"

    def view(self, tensor: Tensor) -> Tensor:
        """This block's entries of a tensor shaped like its parameter."""
        if self.cut is None:
            return tensor
        start, stop, groups = self.cut
        return tensor.unflatten(self.axis, (groups, -1)).narrow(self.axis + 1, start, stop - start)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A copy of this block of each tensor, [n, ...], in float32 or better."""
        stacked = torch.stack([self.view(tensor) for tensor in tensors])
        if self.cut is not None:
            stacked = stacked.flatten(self.axis + 1, self.axis + 2)
        return stacked if stacked.element_size() >= 4 else stacked.float()

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        """`stack`, for weights: the values that the model computes with."""
        stacked = self.stack(parameters)
        return stacked.add_(self.offset) if self.offset else stacked

    def write_(self, parameters: Sequence[Tensor], stacked: Tensor) -> None:
        """The inverse of `read`."""
        targets = [self.view(parameter) for parameter in parameters]
        stacked = stacked - self.offset if self.offset else stacked
        torch._foreach_copy_(targets, stacked.reshape(-1, *targets[0].shape).unbind())
