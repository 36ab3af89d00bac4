"""Candidates for the logit shift and the scale gauges."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..gauges import Block, Cut, Gauge, logit_shift, norm_scale, rescale
from .gradient import Gradient, Layer

TOLERANCE = 1e-3  # true gauges leave about 1e-6 in float32, false ones above 1e-2
NEAREST = 6  # any subset of this many following layers may be a producer's consumers,
FARTHEST = 40  # or all of those up to this many


def shift_candidates(gradient: Gradient) -> Iterator[Gauge]:
    """The last layer, if its gradient sums to zero over the classes."""
    head = gradient.layers[-1]
    if head.is_matrix and head.width == gradient.classes:
        grad = gradient.views(head.outputs()[0])[1]
        if grad.sum(0).norm() < TOLERANCE * grad.norm():
            yield logit_shift(head.outputs())


def scale_candidates(gradient: Gradient) -> Iterator[Gauge]:
    """Producers whose signature is `degree` times the sum of some later layers' signatures."""
    for position, layer in enumerate(gradient.layers):
        later = gradient.layers[position + 1 : position + 1 + FARTHEST]
        readers = [other.inputs() for other in later if other.is_matrix]
        for producer in _producers(layer):
            fitting = [block for block in readers if block.channels == producer[0].channels]
            if match := _match(gradient, producer, fitting):
                consumers, degree = match
                if layer.is_matrix:
                    yield rescale(producer, consumers, degree=degree)
                elif degree == 1:
                    yield norm_scale(producer, consumers, offset=producer[0].offset)


def _producers(layer: Layer) -> Iterator[list[Block]]:
    weight, *bias = layer.outputs()
    yield [weight, *bias]
    if not layer.is_matrix:
        yield [replace(weight, offset=1.0), *bias]
    elif layer.width % 2 == 0:  # gate and up in one matrix
        half = layer.width // 2
        yield layer.outputs(Cut(0, half))
        yield layer.outputs(Cut(half, layer.width))


def _match(
    gradient: Gradient, producer: Sequence[Block], readers: Sequence[Block]
) -> tuple[list[Block], int] | None:
    if not readers:
        return None
    target = gradient.signature(producer)
    subsets = _subsets(len(readers))
    sums = subsets @ torch.stack([gradient.signature([block]) for block in readers])
    for degree in (1, 2):
        fits = (target - degree * sums).norm(dim=1) < TOLERANCE * target.norm()
        if fits.any():
            chosen = subsets[fits][0].tolist()
            return [block for block, used in zip(readers, chosen, strict=True) if used], degree
    return None


def _subsets(count: int) -> Tensor:
    """Rows of zeros and ones, [subsets, count], with subsets of nearer layers first."""
    near = min(count, NEAREST)
    masks = [*range(1, 2**near), *(2**length - 1 for length in range(near + 1, count + 1))]
    return (torch.tensor(masks)[:, None] >> torch.arange(count) & 1).float()
