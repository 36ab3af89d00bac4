"""Scalings of channels that have yet to be applied, and the norms that they would give."""

import math
from collections.abc import Container
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .member import Member, Tensors

if TYPE_CHECKING:
    from .action import Action


class Scaling:
    """For some gauges, `log c` by channel. Each of a gauge's members is to take `c ** power`.

    Norms come from the squared weights, at a matrix-vector product each, so that a search for the
    canonical point makes only one pass over the weights.

    Attributes:
        logs: By gauge, [n, channels].
        unknown: By gauge, the channels that have no scale yet. They count in no other's norms.
        centred: The slots from which a mean has been subtracted.
    """

    def __init__(self, weights: Tensors = (), squares: dict[int, Tensor] | None = None) -> None:
        self.logs: dict[Action, Tensor] = {}
        self.unknown: dict[Action, Tensor] = {}
        self.centred: set[int] = set()
        self._powers: dict[tuple[Action, int], tuple[Tensor, Tensor]] = {}
        self._weights, self._squares = weights, {} if squares is None else squares

    def factors(
        self, sign: int = 1, slots: Container[int] | None = None
    ) -> dict[int, list[tuple[Member, Tensor]]]:
        """By slot, what to multiply its channels by. `sign=-1` undoes that, as gradients need."""
        found: dict[int, list[tuple[Member, Tensor]]] = {}
        for action in self.logs:
            members = [m for m in action.members if slots is None or m.slot in slots]
            for member in members:
                factor = self._power(action, sign * member.power)
                found.setdefault(member.slot, []).append((member, factor))
        return found

    def apply_(self, weights: Tensors) -> None:
        for slot, factors in self.factors().items():
            for member, factor in factors:
                weights[slot].mul_(member.spread(factor, weights[slot].ndim))

    def log_norm(self, action: "Action", side: tuple[Member, ...]) -> Tensor:
        """`log |channel|` over some of a gauge's members, as the other gauges scale them.

        A channel of zeros gets the logarithm of the smallest norm whose square is a normal float.
        """
        energy = self._energy(action, side[0])
        for member in side[1:]:
            energy = energy + self._energy(action, member)
        return energy.clamp_min(torch.finfo(energy.dtype).tiny).log_().mul_(0.5)

    def _energy(self, action: "Action", member: Member) -> Tensor:
        if member.slot not in self._squares:
            squares = self._weights[member.slot] * self._weights[member.slot]
            self._squares[member.slot] = squares.flatten(3).sum(3) if squares.ndim > 3 else squares
        squares = self._squares[member.slot]  # [n, rows] or [n, rows, columns]
        along, across = (
            self._squared_factor(action, member.slot, axis)
            for axis in (member.axis, 1 - member.axis)
        )
        if across is None:
            energy = member.total(squares)
        else:
            energy = _weighted_sum(squares if member.axis else squares.mT, across)
        return energy if along is None else energy * along

    def _squared_factor(self, without: "Action", slot: int, axis: int) -> Tensor | None:
        product = None
        for action in self.logs:
            for member in action.members if action is not without else ():
                if (member.slot, member.axis) == (slot, axis):
                    factor = self._power(action, 2 * member.power)
                    if action in self.unknown:
                        factor = factor.masked_fill(self.unknown[action], 0)
                    product = factor if product is None else product * factor
        return product

    def _power(self, action: "Action", power: int) -> Tensor:
        """`c ** power`, which is computed once for each `log c`."""
        log, known = self.logs[action], self._powers.get((action, power))
        if known is None or known[0] is not log:
            known = self._powers[action, power] = log, (log if power == 1 else power * log).exp()
        return known[1]


class Paths:
    """Three scalings of the same weights, from which the scale gauges read their modes.

    Attributes:
        forward: Gives every channel so far, from the input on, an incoming norm of 1.
        backward: Gives every channel so far, from the output back, an outgoing norm of 1.
        leaving: Takes the weights from the frame to where the parameters are to stand.
        traced: What each gauge's `trace_forward_` has found.
    """

    def __init__(self, weights: Tensors) -> None:
        self.weights, squares = weights, {}
        self.traced: dict[Action, Tensor] = {}
        self.forward = Scaling(weights, squares)
        self.backward = Scaling(weights, squares)
        self.leaving = Scaling(weights, squares)


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """A matrix product saves a pass over memory, but under TF32 it would blur every mode."""
    on_host = rows.is_cpu and not torch.compiler.is_compiling()
    if on_host and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee"):  # pyright: ignore[reportAttributeAccessIssue]
        return (weights[:, None] @ rows)[:, 0]
    return (weights[..., None] * rows).sum(1)


def is_zero(log_norm: Tensor) -> Tensor:
    """Whether a norm is zero, or so small that its square has lost precision."""
    return log_norm < math.log(torch.finfo(log_norm.dtype).tiny) / 2 + 5
