"""Candidates for rotations: pairs over which `sum(W grad^T)` is symmetric within a head."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..gauges import Block, Cut, Gauge, rope_rotation, rotation
from .gradient import Gradient, Layer

TOLERANCE = 1e-4  # of the skew part, relative to a typical entry
WINDOW = 3  # a partner is among this many following matrices
LARGEST_HEAD = 512


class Pair(NamedTuple):
    first: list[Block]
    second: list[Block]
    head_dim: int | None = None  # where the layout implies it


def rotation_candidates(gradient: Gradient) -> list[Gauge]:
    """Candidates in order of preference: where two clash, the first is the larger group."""
    matrices = [layer for layer in gradient.layers if layer.is_matrix]
    found: list[list[Gauge]] = []
    # Backwards, so that values come before their queries and can suggest the head size: under
    # RoPE the queries' gradient does not always reveal it.
    suggested: list[int] = []
    for position in reversed(range(len(matrices))):
        following = matrices[position + 1 : position + 1 + WINDOW]
        for pair, scores in _pairs(gradient, matrices[position], following):
            if not _balanced(gradient, pair):
                continue
            first, second = (_without_inert_bias(gradient, side) for side in pair[:2])
            for head_dim in _head_dims(pair, suggested if scores else []):
                if gauges := _rotations(gradient, first, second, head_dim, scores):
                    found.append(gauges)
                    suggested = [head_dim]
                    break
    return [gauge for gauges in reversed(found) for gauge in gauges]


def _pairs(gradient: Gradient, layer: Layer, following: list[Layer]) -> Iterator[tuple[Pair, bool]]:
    """Pairs that start at `layer`, each with whether it would be queries and keys."""
    for other in following:
        if layer.width <= other.inputs().channels:  # only the reading side can repeat a head
            yield Pair(layer.outputs(), [other.inputs()]), False
        yield Pair(layer.outputs(), other.outputs()), True
    for output in following[:1]:
        for cuts, head_dim in _fused_layouts(layer.width, output.inputs().channels):
            queries, keys, rows = (
                layer.outputs(cut, part) for cut, part in zip(cuts, "qkv", strict=True)
            )
            values = Pair(rows, [output.inputs()], head_dim)
            # With one token the queries do nothing, and all heads would pass for a single one.
            if _balanced(gradient, values) and gradient.reaches(queries[0]):
                yield values, False
                yield Pair(queries, keys, head_dim), True


def _fused_layouts(fused: int, width: int) -> Iterator[tuple[Sequence[Cut], int | None]]:
    """Ways for `fused` rows to hold q, k and v: one after another, or grouped by key head."""
    kv, odd = divmod(fused - width, 2)
    if odd or kv <= 0 or width % kv:
        return
    for groups in (count for count in range(1, kv // 2 + 1) if kv % count == 0):
        q, d = width // groups, kv // groups
        cuts = (Cut(0, q, groups), Cut(q, q + d, groups), Cut(q + d, q + 2 * d, groups))
        yield cuts, d if groups > 1 else None


def _balanced(gradient: Gradient, pair: Pair) -> bool:
    """A cheap first test: one side may be scaled against the other."""
    fewer, more = sorted(side[0].channels for side in pair[:2])
    if more % fewer:
        return False
    first, second = gradient.signature(pair.first), gradient.signature(pair.second)
    return bool((first.sum() - second.sum()).abs() < 1e-3 * (first.norm() + second.norm()))


def _without_inert_bias(gradient: Gradient, side: list[Block]) -> list[Block]:
    """Softmax ignores a key bias unless RoPE or a norm follows it. Its gradient is round-off."""
    weight, *bias = side
    return [weight, *(b for b in bias if gradient.effect(b) > 1e-5 * gradient.effect(weight))]


def _head_dims(pair: Pair, suggested: list[int]) -> list[int]:
    if pair.head_dim:
        return [pair.head_dim]
    channels = min(side[0].channels for side in pair[:2])
    sizes = dict.fromkeys([*suggested, *range(min(channels, LARGEST_HEAD), 1, -1)])
    return [size for size in sizes if channels % size == 0]


def _rotations(
    gradient: Gradient, first: list[Block], second: list[Block], head_dim: int, scores: bool
) -> list[Gauge]:
    """What the first head's pattern of symmetric entries allows at this head size."""
    skew = _relative_skew(gradient, [*first, *second], head_dim)
    if skew.norm() < TOLERANCE * head_dim:
        return [rotation(first, second, head_dim=head_dim)]
    if not scores:
        return []
    # RoPE turns the coordinates before `stop`; those after it may mix freely. Planes too slow to
    # show in float32 look free as well, so the whole torus stays on the list as a fallback.
    symmetric = skew.abs() < TOLERANCE
    stops = [stop for stop in range(2, head_dim + 1, 2) if symmetric[stop:, stop:].all()]
    for stop in stops:
        for interleaved in (True, False):
            if _turns_planes(symmetric, stop, interleaved):
                torus = partial(rope_rotation, first, second, head_dim=head_dim)
                if head_dim - stop < (3 if interleaved else 2):  # nothing beyond a plane is free
                    return [torus(interleaved=interleaved, stop=None if interleaved else stop)]
                free = rotation(first, second, head_dim=head_dim, start=stop)
                if not interleaved:
                    return [free, torus(stop=stop)]
                whole, part = torus(interleaved=True), torus(interleaved=True, stop=stop)
                return [free, whole, part] if gradient.confirmed_exactly else [whole]
    return []


def _relative_skew(gradient: Gradient, blocks: Sequence[Block], head_dim: int) -> Tensor:
    heads = min(block.channels for block in blocks) // head_dim
    products = []
    for block in blocks:
        rows = block.channels // heads
        weight, grad = (x[:rows].unflatten(0, (-1, head_dim)) for x in gradient.views(block))
        products.append(weight @ grad.mT)
    terms = torch.cat(products)
    total = terms.sum(0)
    return ((total - total.T) * head_dim / terms.norm()).cpu()


def _turns_planes(symmetric: Tensor, stop: int, interleaved: bool) -> bool:
    if interleaved:
        return bool(symmetric.diagonal(1)[:stop:2].all())
    return bool(symmetric.diagonal(stop // 2)[: stop // 2].all())
