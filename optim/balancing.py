"""The invertible maps within heads, and the point at which a head's two sides are balanced.

Where queries turn with keys, values with outputs or one linear layer with the next, any invertible
matrix on one side is usually undone by its inverse on the other. The optimizers leave that larger
group alone. A measurement that must depend on the function alone has to fix it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .canonical import canonical_weights
from .discovery.trial import Trial, Weights
from .gauges import Block, Gauge, RopeRotation, Rotation
from .gauges.action import uniform

RIDGE = 1e-9  # added to a Gram matrix, relative to its trace, so that every map is invertible
SMALLEST_GRAM = 1e-18  # and this in absolute terms, for a side of zeros
TOLERANCE = 1e-10  # of the difference between the two sides' Gram matrices, relative to their trace
MAX_SWEEPS = 500  # a pair needs two; a chain needs a number that grows with its length squared


@dataclass(frozen=True, eq=False)
class Heads:
    """The heads of a rotation gauge. A map of them is [heads, subspaces, size, size]."""

    action: Rotation
    blocks: tuple[Block, ...]

    @classmethod
    def among(cls, gauges: Sequence[Gauge]) -> list["Heads"]:
        return [cls(g.action, g.blocks) for g in gauges if isinstance(g.action, Rotation)]

    @property
    def sides(self) -> tuple[tuple[Block, ...], tuple[Block, ...]]:
        """Each side is a matrix, and perhaps its bias."""
        matrices = [index for index, block in enumerate(self.blocks) if block.parameter.ndim > 1]
        return self.blocks[: matrices[-1]], self.blocks[matrices[-1] :]

    @property
    def is_torus(self) -> bool:
        """Whether its subspaces are RoPE's planes, which may only turn and be scaled."""
        return isinstance(self.action, RopeRotation)

    def read(self, weights: Weights, blocks: Sequence[Block]) -> Tensor:
        """Some of its blocks side by side, [heads, subspaces, size, columns]."""
        index = torch.tensor(self.action.subspaces)
        parts = [self._by_head(weights, block)[:, :, index] for block in blocks]
        return torch.cat([part.movedim(1, 3).flatten(3) for part in parts], 3)

    def multiply_(self, weights: Weights, maps: Tensor, blocks: Sequence[Block]) -> None:
        index = torch.tensor(self.action.subspaces)
        for block in blocks:
            rows = self._by_head(weights, block).clone()
            rows[:, :, index] = maps[:, None] @ rows[:, :, index]
            block.write_rows_(weights[block.parameter], rows)

    def transform_(self, weights: Weights, maps: Tensor) -> None:
        """Apply `maps` to the first side, and what undoes them to the second."""
        first, second = self.sides
        self.multiply_(weights, maps, first)
        self.multiply_(weights, maps.inverse().mT, second)

    def balance_(self, weights: Weights) -> Tensor | None:
        """Make the sides' Gram matrices equal, and return the map used; None if they were equal."""
        grams = torch.stack([self.gram(weights, side) for side in self.sides])
        traces = grams.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        if ((grams[0] - grams[1]).abs() <= TOLERANCE * traces.sum(0) + SMALLEST_GRAM).all():
            return None
        ridges = (RIDGE * traces + SMALLEST_GRAM) * torch.eye(grams.shape[-1]).to(grams)
        first, second = torch.linalg.cholesky(grams + ridges)
        # The square-root method of balanced truncation, less its rotation.
        u, values, _ = torch.linalg.svd(second.mT @ first)
        _, stretches, axes = torch.linalg.svd(values.rsqrt()[..., None] * (second @ u).mT)
        maps = axes.mT @ (stretches[..., None] * axes)
        self.transform_(weights, maps)
        return maps

    def orient_(self, weights: Weights) -> None:
        """Turn the first side to face a fixed reference. A chain is then fixed link by link."""
        first = self.read(weights, self.sides[0])
        reference = uniform(first.shape, first, torch.Generator().manual_seed(0))
        self.multiply_(weights, self.action.nearest_element(reference @ first.mT), self.blocks)

    def gram(self, weights: Weights, side: Sequence[Block]) -> Tensor:
        """Of one side, [heads, subspaces, size, size]."""
        rows = self.read(weights, side)
        gram = rows @ rows.mT
        if self.is_torus:  # only a multiple of the identity commutes
            mean = gram.diagonal(dim1=-2, dim2=-1).mean(-1)
            return mean[..., None, None] * torch.eye(2).to(gram)
        return gram

    def _by_head(self, weights: Weights, block: Block) -> Tensor:
        """[heads, repeats, head_dim, columns]"""
        shape = (self.action.heads, -1, self.action.head_dim)
        return block.rows(weights[block.parameter]).unflatten(0, shape)


def invertible_heads(trial: Trial, gauges: Sequence[Gauge]) -> list[Heads]:
    """The rotation gauges that hold for every invertible map. A norm within a head prevents it."""

    def stretch_(heads: Heads, weights: Weights) -> None:
        moved = {block.parameter: weights[block.parameter] for block in heads.blocks}
        precise = {parameter: value.cpu().double() for parameter, value in moved.items()}
        heads.balance_(precise)  # random weights are far from balanced
        weights.update({p: precise[p].to(value) for p, value in moved.items()})

    return trial.confirmed(Heads.among(gauges), stretch_)


def balance_(weights: Weights, every: Sequence[Heads]) -> dict[Heads, Tensor]:
    """Take float64 `weights` to the point of least norm under these maps, and return each map."""
    applied: dict[Heads, Tensor] = {}
    for _ in range(MAX_SWEEPS):
        maps = {heads: m for heads in every if (m := heads.balance_(weights)) is not None}
        if not maps:
            break
        applied |= {
            heads: m @ applied[heads] if heads in applied else m for heads, m in maps.items()
        }
    return applied


def balanced_weights(
    model: nn.Module,
    example_input: Any,
    gauges: Sequence[Gauge],
    *,
    logits: bool = False,
    dtype: torch.dtype | None = None,
) -> Weights:
    """`canonical_weights`, with the two sides of every head balanced too.

    Copies of one function then give the same values even if they differ by invertible maps within
    heads, or between the layers of a linear network. The values have the parameters' own precision,
    or `dtype`. The other arguments are as for `find_gauges`.
    """
    weights, every = canonical_weights(gauges), Heads.among(gauges)
    moved = {block.parameter for heads in every for block in heads.blocks}
    weights |= {parameter: weights[parameter].cpu().double() for parameter in moved}
    if every:
        balance_(weights, invertible_heads(Trial(model, example_input, logits), gauges))
    for heads in every:
        heads.orient_(weights)
    return {p: value.to(p.device, dtype or p.dtype) for p, value in weights.items()}
