"""The symmetries that keep lengths, each able to choose its element nearest to a target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..balancing import Heads
from ..discovery.trial import Weights
from ..gauges import Block, Gauge


@dataclass(frozen=True, eq=False)
class Symmetry(ABC):
    """A group that mixes the channels of `blocks`."""

    blocks: tuple[Block, ...]

    @abstractmethod
    def match_(self, weights: Weights, target: Weights, by: Sequence[Block]) -> None:
        """Apply the element that takes the blocks `by` nearest to those of `target`."""


@dataclass(frozen=True, eq=False)
class HeadRotation(Symmetry):
    """A rotation gauge, matched by Procrustes's method."""

    heads: Heads

    def match_(self, weights: Weights, target: Weights, by: Sequence[Block]) -> None:
        overlap = self.heads.read(target, by) @ self.heads.read(weights, by).mT
        self.heads.multiply_(weights, self.heads.action.nearest_element(overlap), self.blocks)


@dataclass(frozen=True, eq=False)
class Permutation(Symmetry):
    """Units or heads in any order, matched by solving an assignment problem.

    Attributes:
        count: How many there are. Each owns an equal run of every block's channels.
        groups: They change places only within so many runs, as queries that share a key do.
        signed: The blocks in which a unit may also change its sign, as SwiGLU's linear half may.
        rotations: The gauges within these heads. Heads are compared as if turned at best.
    """

    count: int
    groups: int = 1
    signed: tuple[Block, ...] = ()
    rotations: tuple[Heads, ...] = ()

    def match_(self, weights: Weights, target: Weights, by: Sequence[Block]) -> None:
        from scipy.optimize import linear_sum_assignment  # the optimizers need torch alone

        def overlap(blocks: Sequence[Block]) -> Tensor:  # [the target's units, ours]
            products = (self.units(target, b) @ self.units(weights, b).T for b in blocks)
            return sum(products, torch.zeros(self.count, self.count, dtype=torch.float64))

        turned = [block for heads in self.rotations for block in heads.blocks]
        plain = [b for b in by if not (is_among(b, self.signed) or is_among(b, turned))]
        signed = overlap([block for block in by if is_among(block, self.signed)])
        similarity = overlap(plain) + signed.abs()
        for heads in self.rotations:
            if usable := [block for block in heads.blocks if is_among(block, by)]:
                pairs = heads.read(target, usable)[:, None] @ heads.read(weights, usable).mT
                similarity += (heads.action.nearest_element(pairs) * pairs).sum((2, 3, 4))
        runs = torch.arange(self.count).view(self.groups, -1)
        chosen = [linear_sum_assignment(similarity[r][:, r], maximize=True)[1] for r in runs]
        order = torch.cat([run[columns] for run, columns in zip(runs, chosen, strict=True)])
        self.apply_(weights, order, flipped=signed[runs.flatten(), order] < 0)

    def randomize_(self, weights: Weights, rng: torch.Generator) -> None:
        """Move every unit, and flip every other one."""
        runs = torch.arange(self.count).view(self.groups, -1)
        cycle = torch.randperm(runs.shape[1], generator=rng)
        order = runs.clone()
        order[:, cycle] = runs[:, cycle.roll(1)]
        self.apply_(weights, order.flatten(), flipped=runs.flatten() % 2 == 0)

    def apply_(self, weights: Weights, order: Tensor, flipped: Tensor) -> None:
        for block in self.blocks:
            units = self.units(weights, block)[order]
            if is_among(block, self.signed):
                units[flipped] *= -1
            block.write_rows_(weights[block.parameter], units)

    def units(self, weights: Weights, block: Block) -> Tensor:
        """[count, everything else]"""
        return block.rows(weights[block.parameter]).reshape(self.count, -1)


@dataclass(frozen=True, eq=False)
class StreamRotation(Symmetry):
    """Any rotation of a residual stream. It holds once the gains of its norms are folded to 1.

    Attributes:
        norms: The gauges of those norms. Their gains are not among the blocks.
        fixes_ones: Whether the vector of ones must stay put, as LayerNorm subtracts it.
    """

    norms: tuple[Gauge, ...]
    fixes_ones: bool

    def match_(self, weights: Weights, target: Weights, by: Sequence[Block]) -> None:
        products = [b.rows(target[b.parameter]) @ b.rows(weights[b.parameter]).T for b in by]
        self._turn_towards_(weights, sum(products[1:], products[0]))

    def randomize_(self, weights: Weights, rng: torch.Generator) -> None:
        size = self.blocks[0].channels
        self._turn_towards_(weights, torch.randn(size, size, generator=rng, dtype=torch.float64))

    def _turn_towards_(self, weights: Weights, overlap: Tensor) -> None:
        identity = torch.eye(len(overlap), dtype=torch.float64)
        free = identity  # a basis of what may turn
        if self.fixes_ones:
            free = torch.linalg.qr(torch.ones_like(identity[:, :1]), mode="complete").Q[:, 1:]
        u, _, vh = torch.linalg.svd(free.T @ overlap @ free)
        turn = free @ u @ vh @ free.T + identity - free @ free.T
        for block in self.blocks:
            rows = block.rows(weights[block.parameter])
            block.write_rows_(weights[block.parameter], turn.to(rows) @ rows)


def is_among(block: Block, blocks: Sequence[Block]) -> bool:
    """Whether one of `blocks` has the same channels, or all of that axis."""
    return any(
        other.parameter is block.parameter
        and (other.axis, other.experts) == (block.axis, block.experts)
        and other.cut in (None, block.cut)
        for other in blocks
    )
