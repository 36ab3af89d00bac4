"""Residual streams: units that can be mixed freely, once their norms' gains are folded away."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..discovery.trial import Trial, Weights
from ..gauges import Gauge, NormScale
from .symmetries import Permutation, StreamRotation, is_among

SMALLEST_GAIN = 1e-4  # a smaller one, relative to its norm's largest, cannot be folded


def stream_rotation(
    trial: Trial, units: Permutation, gauges: Sequence[Gauge], *models: Weights
) -> StreamRotation | None:
    """The rotation of these units, if it holds and each of `models` can fold its gains."""
    if any(block.channels != units.count for block in units.blocks):
        return None
    norms = [g for g in gauges if isinstance(g.action, NormScale)]
    norms = [norm for norm in norms if is_among(norm.blocks[0], units.blocks)]
    for sizes in (gains_of(norm, weights).abs() for norm in norms for weights in models):
        if sizes.min() <= SMALLEST_GAIN * sizes.max():
            return None
    folded = trial.copy_of_weights()
    for norm in norms:
        scale_(norm, folded, 1 / gains_of(norm, folded))
    gains = [norm.blocks[0] for norm in norms]
    blocks = tuple(block for block in units.blocks if not is_among(block, gains))
    for fixes_ones in (False, True):
        candidate = StreamRotation(blocks, tuple(norms), fixes_ones)
        turned = {tensor: value.clone() for tensor, value in folded.items()}
        candidate.randomize_(turned, torch.Generator().manual_seed(0))
        if trial.same_function(turned):
            return candidate
    return None


def gains_of(norm: Gauge, weights: Weights) -> Tensor:
    """[1, channels]"""
    return norm.blocks[0].read([weights[norm.blocks[0].parameter]])


def scale_(norm: Gauge, weights: Weights, factors: Tensor) -> None:
    """Move along a norm's gauge by `factors`, which unlike its own elements may be negative."""
    for member, block in zip(norm.action.members, norm.blocks, strict=True):
        values = block.read(tensors := [weights[block.parameter]])
        block.write_(tensors, values * member.spread(factors**member.power, values.ndim))
