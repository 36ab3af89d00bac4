"""The paper's step for scale gauges: turn each side on its sphere, and grow both alike."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..gauges import NormScale, Rescale, Scale
from ..gauges.member import Member, Tensors
from ..rule import State, adam_direction

if TYPE_CHECKING:
    from ..step import Step

# A step in proportion to a side's norm cannot move a zero side. So a channel takes the plain step
# until, in the frame, its smaller side has reached this share of its larger one.
GROWN = 1 / 16


class LogNorm(Scale):
    """Wraps the base rule so that `W <- exp(D) W - lr |W| u`, per channel, on both sides.

    `u` is the base rule's direction for the tangential gradient, made tangential again. `D` is a
    scalar Adam step on the radial gradient that the sides share.
    """

    def start(self, weights: Tensors) -> State:
        state = super().start(weights)
        moments = {name: torch.zeros_like(state["frame"]) for name in ("exp_avg", "exp_avg_sq")}
        return state | moments | {"live": torch.zeros_like(state["frame"], dtype=torch.bool)}

    def coordinates(self, member: Member) -> dict[str, str]:
        return {f"sphere{member.axis}^{member.power}": "frame"}

    def refresh_(
        self, weights: Tensors, state: State, moments: Sequence[tuple[Member, Tensor, int]]
    ) -> None:
        sides = self.squared_sides(weights)
        state["live"] |= sides.amin(0) > GROWN**2 * sides.amax(0)
        state["live"] &= sides.amin(0) > torch.finfo(sides.dtype).tiny ** 0.5

    @property
    def needs_updates(self) -> bool:
        return True

    def enter_(self, step: "Step", state: State) -> None:
        """Keep the tangential part of the gradients, and take the radial step from the rest."""
        producers, consumers = self._tangential_(step.grads, step.weights, state["live"])
        clocks = [step.clocks[member.slot] for member in self.members]
        count = torch.stack([clock.step for clock in clocks]).amax().clamp_min(1)
        settings, moments = clocks[0].settings, (state["exp_avg"], state["exp_avg_sq"])
        direction = adam_direction((producers + consumers) / 2**0.5, *moments, settings, count)
        step.notes[self] = (-settings["lr"] * direction).expm1() * state["live"]

    def leave_(self, step: "Step", state: State) -> None:
        self._tangential_(step.updates, step.weights, state["live"])
        for m in self.members:
            weight = step.weights[m.slot]
            step.updates[m.slot].addcmul_(weight, m.spread(step.notes[self], weight.ndim))

    def _tangential_(self, tensors: Tensors, weights: Tensors, live: Tensor) -> list[Tensor]:
        """`x <- r (x - s W / r^2)` with `r = |W|`. Returns `s = <x, W>` for each side."""
        overlaps = []
        squared_radii = self.squared_sides(weights).where(live, 1)
        for side, squared in zip((self.producers, self.consumers), squared_radii, strict=True):
            terms = [m.total(tensors[m.slot] * weights[m.slot]) for m in side]
            overlaps.append(torch.stack(terms).sum(0) * live)
            radial = overlaps[-1] / squared.clamp_min(torch.finfo(squared.dtype).tiny)
            for m in side:
                weight = weights[m.slot]
                tensors[m.slot].addcmul_(weight, m.spread(radial, weight.ndim), value=-1)
                tensors[m.slot].mul_(m.spread(squared.sqrt(), weight.ndim))
        return overlaps


class LogNormRescale(LogNorm, Rescale):
    pass


class LogNormNormScale(LogNorm, NormScale):
    pass
