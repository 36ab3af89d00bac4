"""The parts of parameters that gauges act on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import GaugeError
from .member import Member

_SPAN = re.compile(r"\[(?:experts (\d),? ?)?(:, )?(?:(\d+):(\d+))?(?: x(\d+))?\]")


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

    Attributes:
        offset: What the model adds to the parameter before using it: 1 for `(1 + gain)` norms.
        experts: For a parameter [experts, a, b], which axis holds each expert's own units: 1 or 2.
            The block is then the matrix [experts * units, shared channels], and a cut takes the
            same units of every expert.
    """

    parameter: Tensor
    axis: int = 0
    cut: Cut | None = None
    offset: float = 0.0
    experts: int | None = None

    @classmethod
    def from_span(cls, parameter: Tensor, span: str) -> "Block":
        """The inverse of `span`."""
        if (match := _SPAN.fullmatch(span)) is None:
            return cls(parameter)
        experts, columns, start, stop, groups = match.groups()
        cut = Cut(int(start), int(stop), int(groups or 1)) if stop else None
        return cls(parameter, int(bool(columns)), cut, experts=int(experts) if experts else None)

    @property
    def span(self) -> str:
        """The cut in index notation, such as `[:, 64:128]`; empty for a whole parameter."""
        parts = [f"experts {self.experts}"] if self.experts else []
        if self.cut:
            repeated = f" x{self.cut.groups}" if self.cut.groups > 1 else ""
            parts.append(f"{':, ' * self.axis}{self.cut.start}:{self.cut.stop}{repeated}")
        return f"[{', '.join(parts)}]" if parts else ""

    @property
    def length(self) -> int:
        """The length of the axis that a cut divides."""
        return self.parameter.shape[self.experts or self.axis]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parameter.shape)
        if self.experts:
            units = self.cut.stop - self.cut.start if self.cut else self.length
            return shape[0] * units, shape[3 - self.experts]
        if self.cut:
            shape[self.axis] = self.cut.groups * (self.cut.stop - self.cut.start)
        return tuple(shape)

    @property
    def channels(self) -> int:
        return self.shape[self.axis]

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def dtype(self) -> torch.dtype:
        """The precision that it is stepped in: float32 or better."""
        return torch.promote_types(self.parameter.dtype, torch.float32)

    @property
    def is_plain(self) -> bool:
        """Whether `read` would only copy some consecutive rows of the parameter."""
        rows = self.cut is None or (self.axis == 0 and self.cut.groups == 1)
        return rows and not (self.offset or self.experts) and self.parameter.element_size() >= 4

    def view(self, tensor: Tensor) -> Tensor:
        """This block's entries of a tensor shaped like its parameter, without a copy."""
        if self.experts:
            units = slice(*self.cut[:2]) if self.cut else slice(None)
            return tensor.movedim(self.experts, 1)[:, units]
        if self.cut is None:
            return tensor
        start, stop, groups = self.cut
        return tensor.unflatten(self.axis, (groups, -1)).narrow(self.axis + 1, start, stop - start)

    def rows(self, tensor: Tensor) -> Tensor:
        """This block's entries of a tensor as [channels, everything else]."""
        return self._channels_first(tensor).reshape(self.channels, -1)

    def write_rows_(self, tensor: Tensor, rows: Tensor) -> None:
        """The inverse of `rows`."""
        target = self._channels_first(tensor)
        target.copy_(rows.reshape(target.shape))

    def _channels_first(self, tensor: Tensor) -> Tensor:
        view = self.view(tensor)
        if self.experts:
            return view.movedim(2, 0) if self.axis else view
        axes = (self.axis, self.axis + 1) if self.cut else (self.axis,)
        return view.movedim(axes, tuple(range(len(axes))))

    def by_expert(self, stacked: Tensor) -> Tensor:
        """A view of [n, ...] blocks with the parameter's own axes, [n, experts, a, b]."""
        if not self.experts:
            return stacked
        return stacked.unflatten(1, (len(self.parameter), -1)).movedim(2, self.experts + 1)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A contiguous copy of this block of each tensor, [n, ...], in float32 or better."""
        stacked = torch.stack([self.view(tensor) for tensor in tensors]).contiguous()
        stacked = stacked.view(len(tensors), *self.shape)
        return stacked if stacked.element_size() >= 4 else stacked.float()

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        """`stack`, for weights: the values that the model computes with."""
        stacked = self.stack(parameters)
        return stacked.add_(self.offset) if self.offset else stacked

    def write_(self, parameters: Sequence[Tensor], stacked: Tensor) -> None:
        """The inverse of `read`."""
        targets = [self.view(parameter) for parameter in parameters]
        stacked = stacked - self.offset if self.offset else stacked
        torch._foreach_copy_(targets, stacked.reshape(len(targets), *targets[0].shape).unbind())


Side = Sequence[Block]


def outputs(layer: nn.Module, cut: Cut | None = None) -> list[Block]:
    """What writes a layer's output channels: the rows of its weight, and its bias."""
    parameters = (layer.weight, getattr(layer, "bias", None))
    return [Block(parameter, 0, cut) for parameter in parameters if isinstance(parameter, Tensor)]


def inputs(*layers: nn.Module) -> list[Block]:
    """What reads the layers' input channels: the columns of their weights."""
    return [Block(layer.get_parameter("weight"), 1) for layer in layers]


def members_of(blocks: Side) -> tuple[Member, ...]:
    """A member for each block, once its axis and its cut are seen to fit its parameter."""
    if not blocks:
        raise GaugeError("A gauge needs at least one block.")
    for block in blocks:
        shape = tuple(block.parameter.shape)
        if block.axis not in range(min(2, len(shape))):
            raise GaugeError(f"A parameter of shape {shape} has no channels on axis {block.axis}.")
        start, stop, groups = block.cut or Cut(0, 1)
        if block.experts is not None and not (
            block.experts in (1, 2) and len(shape) == 3 and groups == 1
        ):
            raise GaugeError(f"experts={block.experts} does not fit a parameter of shape {shape}.")
        on_shared_axis = block.experts and block.cut and block.axis
        if (
            on_shared_axis
            or block.length % groups
            or not 0 <= start < stop <= block.length // groups
        ):
            raise GaugeError(f"{block.cut} does not fit axis {block.axis} of shape {shape}.")
    return tuple(Member(slot, block.axis) for slot, block in enumerate(blocks))
