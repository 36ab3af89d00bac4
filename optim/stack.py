"""The one boundary at which parameters become the tensors that a step computes with, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .gauges import Action, Block
from .gauges.member import Member

Factors = Mapping[int, Sequence[tuple[Member, Tensor]]]  # by slot, from `Scaling.factors`


@dataclass(frozen=True, eq=False)
class Stack:
    """Components of one shape: `slots[s][i]` is piece `s` of component `i`.

    A slot is read as one tensor, [n, ...]. If it has one piece that lies in one stretch of memory,
    and nothing scales it, that tensor is the parameter's own memory.
    """

    slots: list[tuple[Block, ...]]
    actions: tuple[Action, ...]

    def copy_of_weights(self) -> list[Tensor]:
        return [slot[0].read([piece.parameter for piece in slot]) for slot in self.slots]

    def read(self, values: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """`copy_of_weights`, from a value for each parameter."""
        return [slot[0].read([values[piece.parameter] for piece in slot]) for slot in self.slots]

    def store_(self, values: Mapping[Tensor, Tensor], weights: Sequence[Tensor]) -> None:
        """The inverse of `read`."""
        for slot, stacked in zip(self.slots, weights, strict=True):
            slot[0].write_([values[piece.parameter] for piece in slot], stacked)

    def weights(self, factors: Factors) -> list[Tensor]:
        found = []
        for index, slot in enumerate(self.slots):
            tensors, scales = [piece.parameter for piece in slot], factors.get(index, ())
            if (own := _in_place(slot, tensors[0])) is not None:
                found.append(_scaled(own, scales))
            else:
                found.append(_scaled_(slot[0].read(tensors), scales))
        return found

    def grad(self, index: int, factors: Factors) -> Tensor:
        """One slot's gradient, with zeros for a missing one."""
        slot, scales = self.slots[index], factors.get(index, ())
        tensors = [_grad(piece.parameter) for piece in slot]
        if (own := _in_place(slot, tensors[0])) is not None:
            return _scaled(own, scales)
        return _scaled_(slot[0].stack(tensors), scales)

    def grads(self, factors: Factors) -> list[Tensor]:
        return [self.grad(index, factors) for index in range(len(self.slots))]

    def write_(self, weights: Sequence[Tensor], factors: Factors) -> None:
        """Put back what `weights` gave. The slots with factors must be the same."""
        for index, (slot, stacked) in enumerate(zip(self.slots, weights, strict=True)):
            scales = factors.get(index, ())
            if (own := _in_place(slot, slot[0].parameter)) is None:
                slot[0].write_([piece.parameter for piece in slot], _scaled_(stacked, scales))
            elif scales:
                *earlier, (member, factor) = scales
                torch.mul(_scaled_(stacked, earlier), member.spread(factor, own.ndim), out=own)


def _in_place(slot: tuple[Block, ...], tensor: Tensor) -> Tensor | None:
    """The slot's entries of `tensor` as [1, ...], if they can be computed with where they lie."""
    piece = slot[0]
    if len(slot) > 1 or not piece.is_plain or not tensor.is_contiguous():
        return None
    tensor = tensor.detach()
    return tensor[None] if piece.cut is None else tensor[None, piece.cut.start : piece.cut.stop]


def _scaled(stacked: Tensor, factors: Sequence[tuple[Member, Tensor]]) -> Tensor:
    """The first factor makes the copy."""
    if not factors:
        return stacked
    (member, factor), *others = factors
    return _scaled_(stacked * member.spread(factor, stacked.ndim), others)


def _scaled_(stacked: Tensor, factors: Sequence[tuple[Member, Tensor]]) -> Tensor:
    for member, factor in factors:
        stacked.mul_(member.spread(factor, stacked.ndim))
    return stacked


def _grad(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
