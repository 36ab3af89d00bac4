"""Choose the element of each symmetry: first by the weights, and then by their midpoint."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..discovery.trial import Weights
from ..gauges import Block
from .symmetries import Symmetry

MAX_SWEEPS = 100
LEAST_PROGRESS = 1e-3  # a sweep that takes a smaller share off the squared distance is the last
REFINEMENTS = 20
RATE = 0.05  # of each refinement, as a share of each tensor's norm
SAME_FUNCTION = 1e-9  # a smaller divergence at the midpoint is not worth refining


def match_(symmetries: Sequence[Symmetry], weights: Weights, target: Weights) -> None:
    """Block coordinate descent on the squared distance, with each tensor at unit mean square."""
    importance = _importance(weights, target)
    pull = {tensor: value * importance[tensor] for tensor, value in target.items()}
    for symmetry, known in _from_the_outside_in(symmetries):
        symmetry.match_(weights, pull, known)
    distance = math.inf
    for _ in range(MAX_SWEEPS):
        for symmetry in symmetries:
            symmetry.match_(weights, pull, symmetry.blocks)
        squares = (importance[t] * float(weights[t].dist(target[t])) ** 2 for t in weights)
        before, distance = distance, sum(squares)
        if distance >= (1 - LEAST_PROGRESS) * before:
            break


def refine_(
    symmetries: Sequence[Symmetry],
    weights: Weights,
    target: Weights,
    outputs: Callable[[Weights], Tensor],
    logits: bool,
) -> None:
    """Bring the output halfway between the two models nearer to the mean of their outputs.

    Many matches are about as near in weights, and differ a lot in that. The weights are matched to
    a point that starts at the target and goes down the midpoint's gradient: the straight-through
    estimator of Ainsworth et al. (arXiv 2209.04836). The best match that it meets is kept.
    """
    ends = torch.stack([outputs(weights), outputs(target)])
    mean = ends.logsumexp(0) - math.log(2) if logits else ends.mean(0)
    importance = _importance(weights, target)
    pull = {tensor: value * importance[tensor] for tensor, value in target.items()}
    least, best = math.inf, weights
    for step in range(REFINEMENTS + 1):
        with torch.enable_grad():
            midpoint = {
                t: weights[t].lerp(target[t], 0.5).requires_grad_(t.requires_grad) for t in weights
            }
            errors = mean - outputs(midpoint)
            loss = (mean.exp() * errors.nan_to_num(0) if logits else errors.square()).sum(-1).mean()
        if (divergence := float(loss)) < least:
            least, best = divergence, {tensor: value.clone() for tensor, value in weights.items()}
        if step == REFINEMENTS or not divergence > SAME_FUNCTION:
            break
        leaves = {tensor: value for tensor, value in midpoint.items() if tensor.requires_grad}
        grads = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        for tensor, grad in zip(leaves, (grad.to_dense() for grad in grads), strict=True):
            if size := float(grad.norm()):
                length = RATE * importance[tensor] * float(target[tensor].norm())
                pull[tensor].sub_(grad, alpha=length / size)
        for symmetry in symmetries:
            symmetry.match_(weights, pull, symmetry.blocks)
    weights.update(best)


def _importance(weights: Weights, target: Weights) -> dict[Tensor, float]:
    squares = {t: float(weights[t].square().mean() + target[t].square().mean()) for t in weights}
    return {tensor: 1 / square if square > 1e-30 else 0.0 for tensor, square in squares.items()}


def _from_the_outside_in(symmetries: Sequence[Symmetry]) -> Iterator[tuple[Symmetry, list[Block]]]:
    """Each symmetry, with its blocks that no later one moves along another axis.

    The first are those that face the model's input or output. Blocks whose other axes are still in
    an arbitrary order would only add noise to a first match.
    """
    waiting = list(symmetries)
    while waiting:
        open_axes: dict[Tensor, set[int]] = {}
        for block in (block for symmetry in waiting for block in symmetry.blocks):
            open_axes.setdefault(block.parameter, set()).add(block.axis)
        known = {s: [b for b in s.blocks if open_axes[b.parameter] == {b.axis}] for s in waiting}
        ready = (s for s in waiting if any(block.parameter.ndim > 1 for block in known[s]))
        first = next(ready, waiting[0])
        yield first, known[first] or list(first.blocks)
        waiting.remove(first)
