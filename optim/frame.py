"""The canonical point of an orbit under shifts and scales, and the way back from it.

Whatever is computed at the canonical point is the same for every copy of a function. The *modes*
say where on its orbit a copy lies. Rotations have no mode; `moments.py` gives them their basis.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .gauges import Action, Gauge, LogitShift, NormScale, Rescale, Scale
from .gauges.action import Tensors
from .gauges.scale import Scaling
from .layout import stacks

# Any fixed number of balancing sweeps gives a canonical point; more give a better balanced one.
CHAIN_SWEEPS = 2


class Frame:
    """Finds the canonical point of some weights: centre heads, fold gains, balance hidden units.

    The weights are centred in place at once. `enter_` or `restore_` then scales them.

    A channel with a zero side has no canonical point and is left as it is. It becomes *live* when
    it has grown so close to that point that joining the frame barely changes its step.

    Args:
        actions: The gauges of one stack.
        weights: Its working copy.
        was_live: Each scale gauge's live channels at the last step, if there was one.
    """

    def __init__(
        self,
        actions: Sequence[Action],
        weights: Tensors,
        was_live: Mapping[Action, Tensor] | None = None,
        *,
        live: Mapping[Action, Tensor] | None = None,
    ) -> None:
        self._weights = weights
        self._shifts = [action for action in actions if isinstance(action, LogitShift)]
        self._norms = [action for action in actions if isinstance(action, NormScale)]
        self._units = [action for action in actions if isinstance(action, Rescale)]
        self._scaling = Scaling(weights)
        self.live = dict(live or {})
        self.modes: dict[Action, Tensor] = {}

        for shift in self._shifts:
            self.modes[shift] = shift.mean_row(weights)
            shift.flow_(weights, -self.modes[shift])
        if live is None:
            for scale in [*self._norms, *self._units]:
                self._survey(scale, (was_live or {}).get(scale))
        for norm in self._norms:
            self._move(norm, -self._scaling.log_norm(norm.producers))
        self._balance()

    def enter_(self, grads: Tensors = ()) -> None:
        """Take the weights to the canonical point, and their gradients with them."""
        self._scaling.apply_(self._weights, grads)

    def restore_(self, modes: Mapping[Action, Tensor]) -> None:
        """Take the weights to the point of their orbit that has the given modes."""
        # In this order no move disturbs a mode that was set before it.
        for unit in self._units:
            self._move(unit, modes[unit] / (1 + unit.degree))
        for norm in self._norms:
            self._move(norm, (modes[norm] - self._imbalance(norm)) / 2)
        self._scaling.apply_(self._weights)
        for shift in self._shifts:
            shift.flow_(self._weights, modes[shift])

    def _survey(self, scale: Scale, was_live: Tensor | None) -> None:
        produced = self._scaling.log_norm(scale.producers)
        consumed = self._scaling.log_norm(scale.consumers)
        self.modes[scale] = produced - consumed
        underflow = math.log(torch.finfo(produced.dtype).tiny) / 2
        live = torch.minimum(produced, consumed) > underflow + 5
        if was_live is not None:
            grown = self.modes[scale].abs() < math.log(4)
            if isinstance(scale, NormScale):
                grown &= produced.abs() < math.log(2)
            live &= was_live | grown
        self.live[scale] = live

    def _balance(self) -> None:
        """Equalise each unit's two sides. Its mode is the imbalance that this removes."""
        moved: dict[Action, Tensor | float] = dict.fromkeys(self._units, 0.0)
        chained = len(self._units) > 1
        if chained:  # Unit norms from input to output erase where on the orbit the chain began.
            for unit in self._units:
                moved[unit] = self._move(unit, -self._scaling.log_norm(unit.producers))
            self._share_out(moved)
        for unit in self._units * (CHAIN_SWEEPS if chained else 1):
            total = moved[unit] + self._move(unit, -self._imbalance(unit) / (1 + unit.degree))
            moved[unit], self.modes[unit] = total, -(1 + unit.degree) * total

    def _share_out(self, moved: dict[Action, Tensor | float]) -> None:
        """Spread the scale that has piled up in a chain's last layer evenly over its layers.

        Sweeps would need a number that grows with the square of the chain's length for this.
        """
        for position, unit in reversed(list(enumerate(self._units, 1))):
            live = self.live[unit]
            excess = (self._imbalance(unit) * live).sum(1, True) / live.sum(1, True).clamp_min(1)
            share = position / (1 + position * unit.degree)
            moved[unit] = moved[unit] + self._move(unit, -share * excess)

    def _imbalance(self, scale: Scale) -> Tensor:
        return self._scaling.log_norm(scale.producers) - self._scaling.log_norm(scale.consumers)

    def _move(self, scale: Scale, generator: Tensor) -> Tensor:
        generator = generator * self.live[scale]
        self._scaling.compose(scale, generator)
        return generator


@torch.no_grad()
def canonical_weights(gauges: Sequence[Gauge]) -> dict[Tensor, Tensor]:
    """For each parameter that `gauges` move, its value at the canonical point of the orbit."""
    copies = {b.parameter: b.parameter.detach().clone() for gauge in gauges for b in gauge.blocks}
    for stack in stacks(copies, gauges):
        weights = stack.weights()
        Frame(stack.actions, weights).enter_()
        for slot, stacked in zip(stack.slots, weights, strict=True):
            slot[0].write_([copies[piece.parameter] for piece in slot], stacked)
    return copies
