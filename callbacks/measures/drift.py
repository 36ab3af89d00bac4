"""How far weights have moved along their gauge orbits, under any optimizer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...optim import Gauge, Kind
from ...optim.frame import Frame
from ...optim.gauges import Action, LogitShift, NormScale, Rescale, Rotation, Scale
from ...optim.layout import stacks

Origin = list[list[Tensor]]  # what `drift` needs of each gauge's first position

# A unit or head is dead once its size is below this share of the largest in its layer. It then adds
# under a millionth as much to the output, and decay leaves its place on the orbit to round-off.
DEAD_SHARE = 1e-3
SMALLEST_LAYER = 1e-2  # a smaller largest unit counts as this large, so that a whole layer can die


class Position(NamedTuple):
    """Where one gauge stands, on weights from which the gauges before it have been removed."""

    action: Action
    weights: list[Tensor]
    mode: Tensor  # NaN for a dead channel; empty for a rotation


@torch.no_grad()
def positions(gauges: Sequence[Gauge]) -> list[Position]:
    """A float64 snapshot of where each gauge stands."""
    found = []
    for stack in stacks(dict.fromkeys(b.parameter for g in gauges for b in g.blocks), gauges):
        weights = [weight.to(torch.float64, copy=True) for weight in stack.weights()]
        canonical = [weight.clone() for weight in weights]
        frame = Frame(stack.actions, canonical)
        frame.enter_()
        for stage in (LogitShift, NormScale, Rescale, Rotation):
            actions = [action for action in stack.actions if isinstance(action, stage)]
            for action in actions:
                mode = frame.modes.get(action, torch.empty(0))
                if isinstance(action, Scale):
                    is_alive = frame.live[action] & _is_alive(_unit_sizes(action, canonical))
                    mode = mode.where(is_alive, torch.nan)
                found.append(Position(action, weights, mode))
            if actions and stage is not Rotation:
                weights = [weight.clone() for weight in weights]
                Frame(actions, weights).enter_()
    return found


def origin(start: Sequence[Position]) -> Origin:
    """The part of `start` to keep for `drift`: modes, or the weights that a rotation turns."""
    return [
        [weights[m.slot].cpu() for m in action.members]
        if isinstance(action, Rotation)
        else [mode.cpu()]
        for action, weights, mode in start
    ]


def drift(start: Origin, now: Sequence[Position]) -> dict[Kind, float]:
    """The RMS distance of the modes from `start`, by kind.

    Rotations have no mode. Theirs is the RMS angle, in radians, of the rotation that best aligns
    the heads with their start. Horizontal motion changes that too.
    """
    terms = []
    for first, (action, weights, mode) in zip(start, now, strict=True):
        if isinstance(action, Rotation):
            earlier = list(weights)
            for member, weight in zip(action.members, first, strict=True):
                earlier[member.slot] = weight.to(weights[member.slot])
            change = _procrustes_angles(action, earlier, weights)
            energies = action.outer(weights, weights).diagonal(dim1=-2, dim2=-1).sum(-1)
            change[~_is_alive(energies.sqrt())] = torch.nan
        else:
            change = mode - first[0].to(mode)
        terms.append((action.kind, change.square().nansum(), change.isfinite().sum()))
    return _root_ratios(terms)


def leak(before: Sequence[Position], after: Sequence[Position]) -> dict[Kind, float]:
    """The share of an update's length that lies along the orbits, by kind."""
    terms = []
    for (action, old, old_mode), (_, new, new_mode) in zip(before, after, strict=True):
        change = [b - a for a, b in zip(old, new, strict=True)]
        total = torch.stack([change[m.slot].square().sum() for m in action.members]).sum()
        moved = (new_mode - old_mode).square()
        if isinstance(action, Scale):  # in the metric |dW|^2 / |W|^2 of each channel's sides
            relative = (_side_energies(action, change) / _side_energies(action, old)).sum(0)
            total = relative.where(moved.isfinite(), 0).sum()
            vertical = moved.nansum() * (1 + action.degree**2) / (1 + action.degree) ** 2
        elif isinstance(action, Rotation):
            if (spectrum := action.spectrum(old)) is None:
                continue
            horizontal = [part.clone() for part in change]
            action.project_(horizontal, old, *spectrum)
            removed = [(change[m.slot] - horizontal[m.slot]).square().sum() for m in action.members]
            vertical = torch.stack(removed).sum()
        else:
            head = action.members[0]
            vertical = moved.sum() * old[head.slot].shape[head.axis + 1]
        terms.append((action.kind, vertical, total))
    return _root_ratios(terms)


def _is_alive(sizes: Tensor) -> Tensor:
    """For the sizes of units or heads, [n, units]."""
    return sizes > DEAD_SHARE * sizes.amax(1, keepdim=True).clamp_min(SMALLEST_LAYER)


def _unit_sizes(action: Scale, weights: list[Tensor]) -> Tensor:
    """The norm that each channel's two sides would have if they were balanced, [n, channels]."""
    produced, consumed = _side_energies(action, weights)
    return (produced**action.degree * consumed) ** (0.5 / (1 + action.degree))


def _side_energies(action: Scale, tensors: list[Tensor]) -> Tensor:
    """The squared norm of each channel's producers and of its consumers, [2, n, channels]."""
    sides = (action.producers, action.consumers)
    sums = [torch.stack([m.total(tensors[m.slot].square()) for m in s]).sum(0) for s in sides]
    return torch.stack(sums)


def _procrustes_angles(action: Rotation, old: list[Tensor], new: list[Tensor]) -> Tensor:
    cells = torch.tensor(action.cells, device=new[0].device)
    overlap = action.outer(new, old)[..., cells[:, :, None], cells[:, None, :]]
    if cells.shape[1] == 2:  # a plane may turn but not flip
        a, b, c, d = overlap.flatten(-2).unbind(-1)
        return torch.atan2(c - b, a + d)
    u, _, vh = torch.linalg.svd(overlap)
    chords = torch.linalg.svdvals(u @ vh - torch.eye(cells.shape[1]).to(u))
    return 2 * (chords / 2).clamp_max(1).asin()


def _root_ratios(terms: Iterable[tuple[Kind, Tensor, Tensor]]) -> dict[Kind, float]:
    sums: dict[Kind, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for kind, numerator, denominator in terms:
        sums[kind][0] += float(numerator)
        sums[kind][1] += float(denominator)
    return {kind: (top / bottom) ** 0.5 if bottom else 0.0 for kind, (top, bottom) in sums.items()}
