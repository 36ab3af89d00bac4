"""How far weights have moved along their gauge orbits, under any optimizer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from ...optim import Gauge, Kind
from ...optim.canonical import forward_paths, to_frame_
from ...optim.gauges.action import Position
from ...optim.layout import stacks

Origin = list[list[Tensor]]  # what `drift` needs of each gauge's first position


@torch.no_grad()
def positions(gauges: Sequence[Gauge]) -> list[Position]:
    """A float64 snapshot of where each gauge stands."""
    found = []
    for stack in stacks(dict.fromkeys(b.parameter for g in gauges for b in g.blocks), gauges):
        weights = [weight.double() for weight in stack.copy_of_weights()]
        paths, canonical = forward_paths(stack.actions, _copied(weights)), _copied(weights)
        modes = {action: action.mode(paths) for action in reversed(stack.actions)}
        to_frame_(stack.actions, canonical)
        for _, stage in groupby(stack.actions, lambda action: action.stage):
            actions = list(stage)
            for action in actions:
                dead = ~torch.as_tensor(action.alive(canonical), device=modes[action].device)
                found.append(Position(action, weights, modes[action].masked_fill(dead, torch.nan)))
            to_frame_(actions, weights := _copied(weights))
    return found


def origin(start: Sequence[Position]) -> Origin:
    """The part of `start` to keep for `drift`: modes, or the weights that a rotation turns."""
    return [[tensor.cpu() for tensor in at.action.origin(at)] for at in start]


def drift(start: Origin, now: Sequence[Position]) -> dict[Kind, float]:
    """The RMS distance of the modes from `start`, by kind.

    Rotations have no mode. Theirs is the RMS angle, in radians, of the rotation that best aligns
    the heads with their start. Horizontal motion changes that too.
    """
    changes: list[tuple[Kind, Tensor]] = [
        (at.action.kind, at.action.drift(first, at)) for first, at in zip(start, now, strict=True)
    ]
    return _root_ratios((kind, x.square().nansum(), x.isfinite().sum()) for kind, x in changes)


def leak(before: Sequence[Position], after: Sequence[Position]) -> dict[Kind, float]:
    """The share of an update's length that lies along the orbits, by kind."""
    pairs = zip(before, after, strict=True)
    return _root_ratios((old.action.kind, *old.action.leak(old, new)) for old, new in pairs)


def _copied(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.clone() for weight in weights]


def _root_ratios(terms: Iterable[tuple[Kind, Tensor, Tensor]]) -> dict[Kind, float]:
    sums: dict[Kind, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for kind, numerator, denominator in terms:
        sums[kind][0] += float(numerator)
        sums[kind][1] += float(denominator)
    return {kind: (top / bottom) ** 0.5 if bottom else 0.0 for kind, (top, bottom) in sums.items()}
