"""The canonical point of an orbit, and the modes that say where on it some weights lie.

Whatever is computed at the canonical point is the same for every copy of a function.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from .gauges import Action, Gauge
from .gauges.member import Tensors
from .gauges.scaling import Paths, Scaling
from .layout import stacks
from .rule import State

SWEEPS = 2  # any fixed number gives a canonical point; more give a chain a better balanced one


def to_frame_(
    actions: Sequence[Action], weights: Tensors, states: Mapping[Action, State] | None = None
) -> Scaling:
    """Take `weights` to their canonical point, up to rotations, and return the scaling used.

    An optimizer's `states` hold its choice of that point. Without them it is the balanced one.
    """
    states = states or {action: {} for action in actions}
    for action in actions:
        action.centre_(weights)
    scaling = Scaling(weights)
    scaling.centred = {m.slot for action in actions if action.is_last for m in action.members}
    for action in actions:
        action.anchor_forward(scaling, states[action])
    for action in reversed(actions):
        action.anchor_backward(scaling, states[action])
    for action in [*actions] * SWEEPS:
        action.balance(scaling, states[action])
    scaling.apply_(weights)
    return scaling


def forward_paths(actions: Iterable[Action], weights: Tensors) -> Paths:
    """Prepare for each gauge's `mode` or `hold_`, to be called in reverse. It changes `weights`."""
    paths = Paths(weights)
    for action in actions:
        action.trace_forward_(paths)
    return paths


@torch.no_grad()
def canonical_weights(gauges: Sequence[Gauge]) -> dict[Tensor, Tensor]:
    """For each parameter that `gauges` move, its value at the canonical point of the orbit.

    Two copies of one function give the same values, if they differ only along these gauges.
    """
    copies = {b.parameter: b.parameter.detach().clone() for gauge in gauges for b in gauge.blocks}
    for stack in stacks(copies, gauges):
        weights = stack.copy_of_weights()
        to_frame_(stack.actions, weights)
        for action in stack.actions:
            action.orient_(weights)
        stack.store_(copies, weights)
    return copies
