"""Pairs of layers that share heads: `sum(W grad^T)` over the pair is symmetric within each."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..gauges import Block, Cut

if TYPE_CHECKING:
    from .gradient import Gradient, Layer

TOLERANCE = 1e-4  # of the skew part, relative to a typical entry
WINDOW = 3  # a partner is among this many following matrices
LARGEST_HEAD = 512


class Pair(NamedTuple):
    first: list[Block]
    second: list[Block]
    head_dim: int | None = None  # where the layout implies it


class HeadPair(NamedTuple):
    """Queries and keys, or values and outputs.

    Attributes:
        rope_dim: RoPE turns this many of a head's coordinates, the first ones; 0 without RoPE.
        interleaved: Whether its planes are `(2i, 2i + 1)`, and not `(i, i + rope_dim / 2)`.
        has_free_part: Whether the coordinates after those seem free to mix.
    """

    first: list[Block]
    second: list[Block]
    head_dim: int
    rope_dim: int
    interleaved: bool
    has_free_part: bool


def find_head_pairs(gradient: "Gradient") -> list[HeadPair]:
    matrices = [layer for layer in gradient.layers if layer.is_matrix]
    found: list[HeadPair] = []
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
                if pattern := _pattern(gradient, [*first, *second], head_dim, scores):
                    found.append(HeadPair(first, second, head_dim, *pattern))
                    suggested = [head_dim]
                    break
    return found[::-1]


def _pairs(
    gradient: "Gradient", layer: "Layer", following: list["Layer"]
) -> Iterator[tuple[Pair, bool]]:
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


def _balanced(gradient: "Gradient", pair: Pair) -> bool:
    """A cheap first test: one side may be scaled against the other."""
    fewer, more = sorted(side[0].channels for side in pair[:2])
    if more % fewer:
        return False
    first, second = gradient.signature(pair.first), gradient.signature(pair.second)
    return bool((first.sum() - second.sum()).abs() < 1e-3 * (first.norm() + second.norm()))


def _without_inert_bias(gradient: "Gradient", side: list[Block]) -> list[Block]:
    """Softmax ignores a key bias unless RoPE or a norm follows it. Its gradient is round-off."""
    weight, *bias = side
    return [weight, *(b for b in bias if gradient.effect(b) > 1e-5 * gradient.effect(weight))]


def _head_dims(pair: Pair, suggested: list[int]) -> list[int]:
    if pair.head_dim:
        return [pair.head_dim]
    channels = min(side[0].channels for side in pair[:2])
    sizes = dict.fromkeys([*suggested, *range(min(channels, LARGEST_HEAD), 1, -1)])
    return [size for size in sizes if channels % size == 0]


def _pattern(
    gradient: "Gradient", blocks: list[Block], head_dim: int, scores: bool
) -> tuple[int, bool, bool] | None:
    """The rest of a `HeadPair`, if the first head's symmetric entries allow this head size."""
    skew = _relative_skew(gradient, blocks, head_dim)
    if skew.norm() < TOLERANCE * head_dim:
        return 0, False, True
    symmetric = skew.abs() < TOLERANCE
    stops = [stop for stop in range(2, head_dim + 1, 2) if symmetric[stop:, stop:].all()]
    for stop in stops if scores else ():
        for interleaved in (True, False):
            if _turns_planes(symmetric, stop, interleaved):
                # Slow planes look free too, and only a trial in float64 can tell them apart.
                free = head_dim - stop >= (3 if interleaved else 2)
                return stop, interleaved, free and (gradient.confirmed_exactly or not interleaved)
    return None


def _relative_skew(gradient: "Gradient", blocks: Sequence[Block], head_dim: int) -> Tensor:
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
