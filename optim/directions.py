"""The units and the directions that each layer of a model could lose most easily."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .alignment.symmetries import Permutation
from .alignment.units import find_permutations
from .balancing import Heads
from .discovery.trial import Trial, Weights
from .gauges import Gauge

CANDIDATES = 4  # for each layer
RESOLUTION = 1e-3  # a smaller direction, relative to its layer's largest, is mostly round-off


class Direction(NamedTuple):
    """A part of the weights, without which they are at a singular point.

    Attributes:
        removed: That part.
        tangent: The way back from there, scaled to the size of the layer's largest such part.
        size: The size of `removed` on that scale.
    """

    removed: Weights
    tangent: Weights
    size: float


def weakest_directions(
    model: nn.Module, example_input: Any, gauges: Sequence[Gauge], weights: Weights, logits: bool
) -> dict[str, Iterator[Direction]]:
    """A few for each layer of units, and each chain of rotation gauges, the weakest first.

    They are named after their first matrix. `weights` must be balanced, and in float64.
    """
    trial = Trial(model, example_input, logits)
    found = [(c[0].blocks[0], _of_chain(c, weights)) for c in _chains(Heads.among(gauges))]
    for units in find_permutations(trial, gauges):
        matrices = [block for block in units.blocks if block.parameter.ndim > 1]
        # Not heads, and not a residual stream, which many matrices write and read.
        if not units.rotations and units.groups == 1 and len(matrices) <= 3:
            found.append((matrices[0], _of_units(units, weights)))
    order: dict[Tensor, int] = {p: position for position, p in enumerate(trial.generic.names)}
    return {
        trial.generic.names[block.parameter].removesuffix(".weight") + block.span: islice(
            directions, CANDIDATES
        )
        for block, directions in sorted(found, key=lambda pair: order[pair[0].parameter])
    }


def _of_units(units: Permutation, weights: Weights) -> Iterator[Direction]:
    blocks = [block for block in units.blocks if block.parameter in weights]  # not the buffers
    sizes = torch.cat([units.units(weights, block) for block in blocks], 1).norm(dim=1)
    for unit in (unit for unit in sizes.argsort().tolist() if sizes[unit] > 1e-30):
        part = {block.parameter: torch.zeros_like(weights[block.parameter]) for block in blocks}
        for block in blocks:
            rows = torch.zeros_like(own := units.units(weights, block))
            rows[unit] = own[unit]
            block.write_rows_(part[block.parameter], rows)
        yield _direction(part, float(sizes[unit] / sizes.max()))


def _chains(every: Sequence[Heads]) -> list[list[Heads]]:
    """Gauges in which each one's second matrix is the next one's first, as in a linear network."""
    chains: list[list[Heads]] = []
    for heads in every:
        reader = chains[-1][-1].sides[1][0] if chains else None
        writer = heads.blocks[0]
        if reader and reader.parameter is writer.parameter and reader.axis != writer.axis:
            chains[-1].append(heads)
        else:
            chains.append([heads])
    return chains


def _of_chain(chain: Sequence[Heads], weights: Weights) -> Iterator[Direction]:
    """The eigenvectors of the first link's Gram matrices, each followed through the other links."""
    first = chain[0]
    rows = first.read(weights, first.sides[0])
    values, vectors = torch.linalg.eigh(first.gram(weights, first.sides[0]))
    sizes = (values.clamp_min(0) / values.max()).sqrt()  # [heads, subspaces, size]
    places = torch.cartesian_prod(*(torch.arange(size) for size in sizes.shape))
    for head, subspace, index in places[sizes.flatten().argsort().cpu()].tolist():
        if not (size := float(sizes[head, subspace, index])) > RESOLUTION:
            continue
        vector = vectors[head, subspace, :, index]
        rest = {b.parameter: weights[b.parameter].clone() for link in chain for b in link.blocks}
        for link in chain:
            if link is not first:
                vector = link.blocks[0].rows(weights[link.blocks[0].parameter]) @ vector
            projector = torch.eye(len(vector)).to(rows).repeat(*sizes.shape[:2], 1, 1)
            if first.is_torus:  # one coordinate of a plane cannot go alone
                projector[head, subspace] = 0
            else:
                projector[head, subspace] -= vector.outer(vector) / vector.dot(vector)
            link.multiply_(rest, projector, link.blocks)
        yield _direction({p: weights[p] - value for p, value in rest.items()}, size)


def _direction(part: Weights, size: float) -> Direction:
    return Direction(part, {parameter: value / size for parameter, value in part.items()}, size)
