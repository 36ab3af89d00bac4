"""The rescaling of a hidden unit: its incoming row and bias against its outgoing column."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...rule import State
from ..block import Block, Cut, Side
from ..gauge import Gauge
from ..member import Tensors
from ..scaling import Paths, Scaling, is_zero
from .scale import Scale, find_consumers

if TYPE_CHECKING:
    from ...discovery.gradient import Gradient, Layer

# The least incoming norm at the canonical point. Balancing a small unit any further would take both
# of its sides to the saddle at zero. A measurement takes no step, and so can go nearly all the way.
FLOOR = 0.5
MEASURED_FLOOR = 1e-9


def rescale(producer: Side, consumers: Side, *, degree: int = 1) -> Gauge:
    """Hidden units, e.g. `rescale(outputs(up), inputs(down))`; `degree=2` for squared ReLU."""
    return Rescale.between(producer, consumers, degree)


@dataclass(frozen=True, eq=False)
class Rescale(Scale):
    """At the canonical point a large unit has `|in| = |out|`, and a small one `|in| = floor`.

    `_balanced` joins the two, as a function of the invariant `P = |in| ** degree * |out|`.
    """

    kind = "rescale"
    stage = 2

    @classmethod
    def propose(cls, gradient: "Gradient") -> Iterator[Gauge]:
        for position, layer in enumerate(gradient.layers):
            for producer in _producers(layer):
                if match := find_consumers(gradient, position, producer):
                    yield rescale(producer, match[0], degree=match[1])

    def anchor_backward(self, scaling: Scaling, state: State) -> None:
        """Also spread the scale that has piled up in a chain's last layer over those before it.

        Sweeps of `balance` would need a number that grows with the square of the chain's length.
        """
        super().anchor_backward(scaling, state)
        outgoing = scaling.log_norm(self, self.consumers) - self.degree * scaling.logs[self]
        depth, known = self._depth(scaling), ~scaling.unknown[self]
        moves = depth * _balanced(outgoing, depth * self.degree, state) * known
        mean = moves.sum(1, True) / known.sum(1, True).clamp_min(1)
        scaling.logs[self] = scaling.logs[self] + mean * known

    def balance(self, scaling: Scaling, state: State) -> None:
        incoming, outgoing = (scaling.log_norm(self, s) for s in (self.producers, self.consumers))
        size = _balanced(self.degree * incoming + outgoing, self.degree, state)
        keep = is_zero(incoming) | scaling.unknown[self]
        scaling.logs[self] = torch.where(keep, scaling.logs[self], size - incoming)

    def start(self, weights: Tensors) -> State:
        state = super().start(weights)
        return state | {"log_floor": torch.full_like(state["frame"][:, :1], math.log(FLOOR))}

    def outgoing(self, paths: Paths) -> Tensor:
        """In a chain, both norms are those of all paths through the unit, which no other moves."""
        outgoing = paths.backward.log_norm(self, self.consumers)
        paths.backward.logs[self] = outgoing if self.degree == 1 else outgoing / self.degree
        return outgoing

    def _depth(self, scaling: Scaling) -> int:
        """Its place in its chain, from 1."""
        depths: dict[object, int] = {}
        for action in (action for action in scaling.logs if isinstance(action, Rescale)):
            feeding = [depths.get(member.slot, 0) for member in action.producers]
            depths[action] = depth = 1 + max(feeding)
            depths.update({member.slot: depth for member in action.consumers})
        return depths[self]


def _balanced(log_product: Tensor, degree: int, state: State) -> Tensor:
    """`log a`, where `a^(2k) = P^2 + floor^(2k)` and `k = 1 + degree`. It is smooth at P = 0."""
    floor = state.get("log_floor", log_product.new_full((), math.log(MEASURED_FLOOR)))
    return torch.logaddexp(2 * log_product, 2 * (1 + degree) * floor) / (2 * (1 + degree))


def _producers(layer: "Layer") -> Iterator[list[Block]]:
    """A matrix's rows, or half of them where it holds both the gate and the up projection."""
    if layer.has_experts:
        for axis in (1, 2):
            for cut in _whole_and_halves(layer.weight.shape[axis]):
                yield [Block(layer.weight, 0, cut, experts=axis)]
    elif layer.is_matrix:
        yield from map(layer.outputs, _whole_and_halves(layer.width))


def _whole_and_halves(width: int) -> list[Cut | None]:
    return [None] if width % 2 else [None, Cut(0, width // 2), Cut(width // 2, width)]
