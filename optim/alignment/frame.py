"""The frame in which two models are matched, and the way from there to the reference's weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..balancing import Heads, balance_
from ..canonical import to_frame_
from ..discovery.trial import Weights
from ..gauges import Gauge
from ..gauges.scaling import Scaling
from ..layout import stacks
from .streams import gains_of, scale_

# A unit that is dead in the reference can have any scale there. So a unit or head stays balanced if
# the reference's scale would multiply its squared distance from the reference by more than this.
MAX_GROWTH = 4


class Frame:
    """Fixes every symmetry that changes lengths, so that only rotations and orders are left.

    Args:
        gauges: All of the model's.
        folded: The norms among them whose gains are to become exactly 1.
        heads: The heads to balance.
    """

    def __init__(
        self, gauges: Sequence[Gauge], folded: Sequence[Gauge], heads: Sequence[Heads]
    ) -> None:
        others = [gauge for gauge in gauges if gauge not in folded]
        parameters = dict.fromkeys(block.parameter for gauge in others for block in gauge.blocks)
        self._stacks, self._folded, self._heads = stacks(parameters, others), folded, heads
        self._gains: list[Tensor] = []
        self._scalings: list[tuple[Scaling, list[Tensor]]] = []  # each with the means removed
        self._maps: dict[Heads, Tensor] = {}

    def enter_(self, weights: Weights) -> None:
        """Take `weights` into the frame, and remember the way back to them."""
        self._gains = [gains_of(norm, weights) for norm in self._folded]
        for norm, gains in zip(self._folded, self._gains, strict=True):
            scale_(norm, weights, 1 / gains)
        self._scalings = []
        for stack in self._stacks:
            values, centred = stack.read(weights), stack.read(weights)
            for action in stack.actions:
                action.centre_(centred)
            means = [whole - part for whole, part in zip(values, centred, strict=True)]
            self._scalings.append((to_frame_(stack.actions, values), means))
            stack.store_(weights, values)
        self._maps = balance_(weights, self._heads)

    def leave_(self, weights: Weights, reference: Weights) -> None:
        """Take `reference`, which entered last, back to where it was, and `weights` along."""
        for heads, maps in self._maps.items():
            _restore_heads_(heads, maps.inverse(), weights, reference)
        for stack, (scaling, means) in zip(self._stacks, self._scalings, strict=True):
            values, targets = stack.read(weights), stack.read(reference)
            _restore_scales_(scaling, values, targets)
            stack.store_(weights, [v + mean for v, mean in zip(values, means, strict=True)])
        for norm, gains in zip(self._folded, self._gains, strict=True):
            scale_(norm, weights, gains)


def _restore_heads_(heads: Heads, maps: Tensor, weights: Weights, reference: Weights) -> None:
    heads.transform_(reference, maps)
    moved = {block.parameter: weights[block.parameter].clone() for block in heads.blocks}
    heads.transform_(moved, maps)
    target = heads.read(reference, heads.blocks)
    after, before = (
        (heads.read(values, heads.blocks) - target).square().sum((2, 3), keepdim=True)
        for values in (moved, weights)
    )
    heads.transform_(weights, maps.where(after <= MAX_GROWTH * before, torch.eye(maps.shape[-1])))


def _restore_scales_(scaling: Scaling, values: list[Tensor], targets: list[Tensor]) -> None:
    for action, logs in reversed(scaling.logs.items()):
        slots = {member.slot for member in action.members}
        moved = [value.clone() if slot in slots else value for slot, value in enumerate(values)]
        action.flow_(targets, -logs)
        action.flow_(moved, -logs)
        after, before = (
            sum(m.total((side[m.slot] - targets[m.slot]).square()) for m in action.members)
            for side in (moved, values)
        )
        action.flow_(values, -logs * (after <= MAX_GROWTH * before))
