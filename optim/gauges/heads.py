"""Rotations inside attention heads: of queries with keys, and of values with outputs."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..linalg import eigh
from .action import Action, Member, Tensors, uniform


@dataclass(frozen=True)
class Rotation(Action):
    """One orthogonal matrix per head; the generator is skew, [n, heads, head_dim, head_dim].

    Only coordinates of one *cell* mix. That is the whole head, unless RoPE has taken part of it.
    Under grouped queries `heads` counts key/value heads, and a member may repeat each one.
    """

    kind = "rotation"
    heads: int
    head_dim: int
    cells: tuple[tuple[int, ...], ...]

    def split(self, member: Member, tensor: Tensor) -> Tensor:
        """`tensor` as [n, heads, repeats, head_dim, columns]."""
        if member.axis:
            tensor = tensor.transpose(1, 2)
        repeats = tensor.shape[1] // (self.heads * self.head_dim)
        return tensor.reshape(tensor.shape[0], self.heads, repeats, self.head_dim, -1)

    def join(self, member: Member, split: Tensor, like: Tensor) -> Tensor:
        """The inverse of `split`."""
        if member.axis:
            split = split.unflatten(4, (like.shape[1], -1)).movedim(4, 1)
        return split.reshape_as(like)

    def times(self, matrix: Tensor, member: Member, tensor: Tensor) -> Tensor:
        """Each head of `tensor` multiplied by its own `matrix`."""
        return self.join(member, _turn(matrix, member, self.split(member, tensor)), tensor)

    def outer(self, left: Tensors, right: Tensors) -> Tensor:
        """`sum(left right^T)` over the members, per head."""
        products = [
            self.split(m, left[m.slot]) @ self.split(m, right[m.slot]).mT for m in self.members
        ]
        return torch.cat(products, 2).sum(2)

    def mask(self, like: Tensor) -> Tensor:
        """1 where two coordinates share a cell, else 0, [head_dim, head_dim]."""
        return _cell_mask(self.cells, self.head_dim, like.device, like.dtype)

    def spectrum(self, weights: Tensors) -> tuple[Tensor, Tensor] | None:
        """Eigenvalues and eigenvectors of each head's Gram matrix; None if they cannot be had.

        Coordinates outside the cell keep their own axes, with eigenvalue zero.
        """
        gram = self.outer(weights, weights)
        cell = slice(self.cells[0][0], self.cells[0][-1] + 1)
        if (found := eigh(gram[..., cell, cell])) is None:
            return None
        values = gram.new_zeros(gram.shape[:-1])
        basis = torch.diag_embed(values + 1)
        values[..., cell], basis[..., cell, cell] = found
        return values, basis

    def solve(self, skew: Tensor, weights: Tensors, values: Tensor, basis: Tensor) -> Tensor:
        """The generator A with `A M + M A = skew`, given the spectrum of the Gram matrix M."""
        return basis @ (basis.mT @ skew @ basis * self.mask(skew) / _pair_sums(values)) @ basis.mT

    def project_(self, updates: Tensors, weights: Tensors, values: Tensor, basis: Tensor) -> None:
        """Make `updates` horizontal by subtracting `A W`.

        With the current spectrum this is the orthogonal projector. With an older one A is
        approximate, and an exact line search keeps it from ever adding vertical motion.
        """
        overlap = self.outer(updates, weights)
        generator = self.solve(overlap - overlap.mT, weights, values, basis)
        motions = [_turn(generator, m, self.split(m, weights[m.slot])) for m in self.members]
        size = torch.stack([vector_norm(motion, dim=(2, 3, 4)) for motion in motions])
        size = size.square().sum(0)
        length = (overlap * generator).sum((2, 3)) / size.clamp_min(torch.finfo(size.dtype).tiny)
        length = length[..., None, None, None]
        for m, motion in zip(self.members, motions, strict=True):
            updates[m.slot].sub_(self.join(m, motion.mul_(length), updates[m.slot]))

    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        rotation = torch.linalg.matrix_exp(generator.double()).to(generator.dtype)
        for m in self.members:
            weights[m.slot].copy_(self.times(rotation, m, weights[m.slot]))

    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        overlap = self.outer(grads, weights)
        return (overlap - overlap.mT) * self.mask(overlap)

    def cancelled(self, weights: Tensors, grads: Tensors) -> Tensor:
        terms = self.outer([g.square() for g in grads], [w.square() for w in weights])
        return (2 * terms * self.mask(terms)).flatten(1).sum(1).sqrt()

    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        like = weights[self.members[0].slot]
        noise = uniform((len(like), self.heads, self.head_dim, self.head_dim), like, rng)
        return math.pi / math.sqrt(len(self.cells[0])) * (noise - noise.mT) * self.mask(like)

    def dimension(self, weights: Tensors) -> int:
        return self.heads * sum(math.comb(len(cell), 2) for cell in self.cells)


@dataclass(frozen=True)
class RopeRotation(Rotation):
    """The torus that commutes with RoPE: every cell is one plane, turned by one angle."""

    kind = "rope_rotation"

    def spectrum(self, weights: Tensors) -> tuple[Tensor, Tensor]:
        """On a plane `A M + M A = trace(M) A`, so any basis serves, with half the trace twice."""
        rows = [self.split(m, weights[m.slot]).square().sum((2, 4)) for m in self.members]
        values = torch.stack(rows).sum(0)
        values = (values[..., None, :] * self.mask(values)).sum(-1) / 2
        return values, torch.diag_embed(torch.ones_like(values))

    def solve(self, skew: Tensor, weights: Tensors, values: Tensor, basis: Tensor) -> Tensor:
        return skew * self.mask(skew) / _pair_sums(self.spectrum(weights)[0])


def _turn(matrix: Tensor, member: Member, split: Tensor) -> Tensor:
    """`matrix @ split`, laid out like the member: a transposing copy would cost more."""
    matrix = matrix.unsqueeze(2)
    return (split.mT @ matrix.mT).mT if member.axis else matrix @ split


def _pair_sums(values: Tensor) -> Tensor:
    """`l_i + l_j`, with a floor for pairs of dead directions."""
    precision = torch.finfo(values.dtype)
    floor = 10 * precision.eps * values.amax(-1)[..., None, None] + precision.tiny
    return torch.maximum(values[..., :, None] + values[..., None, :], floor)


@cache
def _cell_mask(
    cells: tuple[tuple[int, ...], ...], size: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    with torch.inference_mode(False):
        mask = torch.zeros(size, size, dtype=dtype)
        for cell in map(torch.tensor, cells):
            mask[cell[:, None], cell] = 1
        return mask.to(device)
