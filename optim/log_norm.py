"""The paper's step for scale gauges: turn each side on its sphere, and grow both alike."""

import torch
from torch import Tensor

from .gauges import Scale
from .gauges.action import Member, Tensors
from .moments import Settings, State, adam_


class LogNormStep:
    """Wraps a base rule so that `W <- exp(D) W - lr |W| u`, per channel, on both sides.

    `u` is the base rule's direction for the tangential gradient, made tangential again. `D` is a
    scalar Adam step on the radial gradient that the sides share. Channels that are not `live`
    pass through untouched.
    """

    def __init__(self, action: Scale, weights: Tensors, live: Tensor) -> None:
        self._weights, self._live, self._members = weights, live, action.members
        self._sides = [
            (side, torch.where(live, self._overlap(side, weights), 1).sqrt())
            for side in (action.producers, action.consumers)
        ]

    def enter_(self, grads: Tensors, state: State, settings: Settings, step: int) -> None:
        """Keep the tangential part of `grads`, and take the radial step from the rest."""
        producers, consumers = self._tangential_(grads)
        radial = (producers + consumers) / 2**0.5
        self._growth = adam_(torch.zeros_like(radial), radial, state, settings, step).expm1_()
        self._growth *= self._live

    def leave_(self, updates: Tensors) -> None:
        """Turn the base rule's `updates` into what is added to the weights."""
        self._tangential_(updates)
        for m in self._members:
            weight = self._weights[m.slot]
            updates[m.slot].addcmul_(weight, m.spread(self._growth, weight))

    def _tangential_(self, tensors: Tensors) -> list[Tensor]:
        """`x <- r (x - s W / r^2)` with `r = |W|`. Returns `s = <x, W>` for each side."""
        overlaps = []
        for side, radius in self._sides:
            overlaps.append(self._overlap(side, tensors) * self._live)
            radial = overlaps[-1] / radius.square()
            for m in side:
                weight = self._weights[m.slot]
                tensors[m.slot].addcmul_(weight, m.spread(radial, weight), value=-1)
                tensors[m.slot].mul_(m.spread(radius, weight))
        return overlaps

    def _overlap(self, side: tuple[Member, ...], tensors: Tensors) -> Tensor:
        return torch.stack([m.total(tensors[m.slot] * self._weights[m.slot]) for m in side]).sum(0)
