"""Rotations inside attention heads: of queries with keys, and of values with outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...errors import GaugeError
from ...linalg import shared_eigh
from ...rule import State
from ..action import Action, Position, is_alive, uniform
from ..block import Side, members_of
from ..gauge import Gauge
from ..member import Member, Tensors

if TYPE_CHECKING:
    from ...discovery.gradient import Gradient
    from ...step import Step

# Eigenvalues form a cluster if `l[i + 1] - l[i] <= CLUSTER_GAP * max(l)`.
CLUSTER_GAP = 1e-5


def rotation(first: Side, second: Side, *, head_dim: int, start: int = 0) -> Gauge:
    """Heads turned together, e.g. `rotation(outputs(v), inputs(o), head_dim=64)`.

    Coordinates before `start` stay put, for heads whose first part belongs to RoPE.
    """
    return Rotation.of([*first, *second], head_dim, [range(start, head_dim)])


@dataclass(frozen=True, eq=False)
class Rotation(Action):
    """One orthogonal matrix per head; the generator is skew, [n, heads, head_dim, head_dim].

    Only the coordinates of one *subspace* mix. That is the whole head, unless RoPE has taken part
    of it. Under grouped queries `heads` counts key/value heads, and a member may repeat each one.

    A rule that works by coordinate does so in the eigenbasis of the head's Gram matrix
    `M = sum(W W^T)`. The eigenvectors of a cluster are arbitrary, so they share a second moment.
    """

    kind = "rotation"
    stage = 3
    heads: int
    head_dim: int
    subspaces: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, blocks: Side, head_dim: int, subspaces: Sequence[Sequence[int]]) -> Gauge:
        members, channels = members_of(blocks), [block.channels for block in blocks]
        if head_dim < 2 or any(count % head_dim or count % min(channels) for count in channels):
            raise GaugeError(
                f"Blocks of {channels} channels do not split into heads of {head_dim}."
            )
        if not subspaces or any(len(s) < 2 or not 0 <= s[0] < s[-1] < head_dim for s in subspaces):
            raise GaugeError(f"A rotation needs two or more of a head's {head_dim} coordinates.")
        heads = min(channels) // head_dim
        return Gauge(cls(members, heads, head_dim, tuple(map(tuple, subspaces))), tuple(blocks))

    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        turn = torch.linalg.matrix_exp(generator.cpu().double())  # a device may lack float64
        # Only the change passes through a product, which TF32 would round to ten bits.
        change = (turn - torch.eye(self.head_dim).to(turn)).to(generator)
        for m in self.members:
            weights[m.slot].add_(m.turn(change, weights[m.slot]))

    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        overlap = self.outer(grads, weights)
        return (overlap - overlap.mT) * self.mask(overlap)

    def vertical_noise_scale(self, weights: Tensors, grads: Tensors) -> Tensor:
        terms = self.outer([g.square() for g in grads], [w.square() for w in weights])
        return (2 * terms * self.mask(terms)).flatten(1).sum(1).sqrt()

    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        like = weights[self.members[0].slot]
        noise = uniform((len(like), self.heads, self.head_dim, self.head_dim), like, rng)
        return math.pi / math.sqrt(len(self.subspaces[0])) * (noise - noise.mT) * self.mask(like)

    def dimension(self, weights: Tensors) -> int:
        return self.heads * sum(math.comb(len(subspace), 2) for subspace in self.subspaces)

    def can_share_channels(self, other: Action) -> bool:
        """Only with a rotation of other coordinates of the same heads, as under partial RoPE."""
        if not isinstance(other, Rotation) or other.head_dim != self.head_dim:
            return False
        turned = [index for subspace in self.subspaces + other.subspaces for index in subspace]
        return len(turned) == len(set(turned))

    @classmethod
    def propose(cls, gradient: "Gradient") -> Iterator[Gauge]:
        for pair in gradient.head_pairs:
            if pair.has_free_part:
                yield rotation(pair.first, pair.second, head_dim=pair.head_dim, start=pair.rope_dim)

    def orient_(self, weights: Tensors) -> None:
        """Face a fixed reference. Unlike an eigenbasis, that leaves no sign or cluster open."""
        rng, reference = torch.Generator().manual_seed(0), list(weights)
        for m in self.members:
            like = weights[m.slot]
            reference[m.slot] = uniform(like.shape[1:], like, rng).expand_as(like)
        turns, turn = self.procrustes(weights, reference), self._identity(weights)
        index = torch.tensor(self.subspaces, device=turn.device)
        turn[..., index[:, :, None], index[:, None, :]] = turns
        for m in self.members:
            weights[m.slot].copy_(m.turn(turn, weights[m.slot]))

    def start(self, weights: Tensors) -> State:
        basis = self._identity(weights)
        return {"values": torch.ones_like(basis[..., 0]), "basis": basis}

    def coordinates(self, member: Member) -> dict[str, str]:
        return {f"basis{member.axis}": "basis"}

    def refresh_(
        self, weights: Tensors, state: State, moments: Sequence[tuple[Member, Tensor, int]]
    ) -> None:
        """If the solver fails, the old basis stays."""
        gram, mixed = self.outer(weights, weights), slice(self.subspaces[0][0], self.head_dim)
        if (found := shared_eigh(gram[..., mixed, mixed])) is None:
            return
        basis = self._identity(weights)  # a coordinate that RoPE has taken keeps its own axis
        state["values"].zero_()
        state["values"][..., mixed], basis[..., mixed, mixed] = found
        change, averaging = basis.mT @ state["basis"], self.averaging(state)
        changes = {1: change, 2: change.square() if averaging is None else averaging @ change**2}
        for member, moment, power in moments:
            if self.coordinates(member):
                moment.copy_(member.turn(changes[power], moment))
        state["basis"].copy_(basis)

    def derive_(self, state: State) -> None:
        state["_mask"] = self.mask(state["values"])
        state["_inverse_sums"] = state["_mask"] / pair_sums(state["values"])
        state.pop("_averaging", None)
        if (averaging := self.averaging(state)) is not None:
            state["_averaging"] = averaging

    def averaging(self, state: State) -> Tensor | None:
        """The matrix that averages a second moment over each cluster; None if there is none."""
        values = state["values"]
        gaps = values.diff(prepend=values[..., :1]).abs()
        cluster = (gaps > CLUSTER_GAP * values.amax(-1, keepdim=True)).cumsum(-1)
        together = (cluster[..., :, None] == cluster[..., None, :]) * self.mask(values)
        return averaging_over(together) if together.triu(1).any() else None

    def enter_(self, step: "Step", state: State) -> None:
        for m in step.by_coordinate(self):
            if self.coordinates(m):
                step.grads[m.slot] = m.turn(state["basis"].mT, step.grads[m.slot])
            if "_averaging" in state:
                step.pools[m.slot].append(partial(m.turn, state["_averaging"]))

    def leave_(self, step: "Step", state: State) -> None:
        for m in step.by_coordinate(self):
            if self.coordinates(m):
                step.updates[m.slot] = m.turn(state["basis"], step.updates[m.slot])

    def invariant_squares(self, member: Member, squares: Tensor) -> Tensor:
        heads = self.split(member, squares)
        return member.join(heads.mean(3, keepdim=True).expand_as(heads), squares)

    @property
    def needs_updates(self) -> bool:
        return True

    def project_(self, step: "Step", state: State) -> None:
        self.make_horizontal_(step.updates, step.weights, state)

    def make_horizontal_(self, updates: Tensors, weights: Tensors, state: State) -> None:
        """Subtract `A W`, where `A M + M A = C - C^T` and `C = sum(update W^T)`.

        With the current spectrum of M this is the orthogonal projector. With an older one A is
        approximate, and an exact line search keeps it from ever adding vertical motion.
        """
        overlap = self.outer(updates, weights)
        generator = self.solve(overlap - overlap.mT, weights, state)
        motions = [m.multiply(generator, self.split(m, weights[m.slot])) for m in self.members]
        size = torch.stack([vector_norm(motion, dim=(2, 3, 4)) for motion in motions])
        size = size.square_().sum(0).clamp_min_(torch.finfo(size.dtype).tiny)
        length = ((overlap * generator).sum((2, 3)) / size)[..., None, None, None]
        for m, motion in zip(self.members, motions, strict=True):
            if (update := updates[m.slot]).ndim <= 3:  # then `split` is a view
                self.split(m, update).addcmul_(motion, length, value=-1)
            else:
                update.sub_(m.join(motion * length, update))

    def solve(self, skew: Tensor, weights: Tensors, state: State) -> Tensor:
        """The generator A with `A M + M A = skew`: in the eigenbasis, a division by `l_i + l_j`."""
        basis = state["basis"]
        return basis @ (basis.mT @ skew @ basis).mul_(state["_inverse_sums"]) @ basis.mT

    def origin(self, start: Position) -> list[Tensor]:
        return [start.weights[member.slot] for member in self.members]

    def drift(self, origin: Tensors, now: Position) -> Tensor:
        """The angles of the rotation that best aligns each head with its start.

        A rotation has no mode, and horizontal motion changes these too.
        """
        earlier = list(now.weights)
        for member, weight in zip(self.members, origin, strict=True):
            earlier[member.slot] = weight.to(now.weights[member.slot])
        turns = self.procrustes(earlier, now.weights)
        chords = torch.linalg.svdvals(turns - torch.eye(turns.shape[-1]).to(turns))
        energies = self.outer(now.weights, now.weights).diagonal(dim1=-2, dim2=-1).sum(-1)
        angles = 2 * (chords / 2).clamp_max(1).asin()
        return angles.where(is_alive(energies.sqrt())[..., None, None], torch.nan)

    def leak(self, before: Position, after: Position) -> tuple[Tensor, Tensor]:
        state, change = self.start(before.weights), self.changes(before, after)
        self.refresh_(before.weights, state, ())
        self.derive_(state)
        horizontal = [part.clone() for part in change]
        self.make_horizontal_(horizontal, before.weights, state)
        vertical = [whole - part for whole, part in zip(change, horizontal, strict=True)]
        return self.squared_length(vertical), self.squared_length(change)

    def procrustes(self, weights: Tensors, target: Tensors) -> Tensor:
        """What turns `weights` nearest to `target`, [n, heads, subspaces, size, size]."""
        overlap = self.outer(target, weights)
        index = torch.tensor(self.subspaces, device=overlap.device)
        return self.nearest_element(overlap[..., index[:, :, None], index[:, None, :]])

    def nearest_element(self, matrices: Tensor) -> Tensor:
        u, _, vh = torch.linalg.svd(matrices)
        return u @ vh

    def split(self, member: Member, tensor: Tensor) -> Tensor:
        """`tensor` as [n, heads, repeats, head_dim, columns]."""
        return member.heads(tensor, self.heads, self.head_dim)

    def outer(self, left: Tensors, right: Tensors) -> Tensor:
        """`sum(left right^T)` over the members, per head."""
        products = (
            self.split(m, left[m.slot]) @ self.split(m, right[m.slot]).mT for m in self.members
        )
        return reduce(Tensor.add_, (x.sum(2) if x.shape[2] > 1 else x[:, :, 0] for x in products))

    def mask(self, like: Tensor) -> Tensor:
        """1 where two coordinates share a subspace, else 0, [head_dim, head_dim]."""
        mask, index = torch.zeros(self.head_dim, self.head_dim), torch.tensor(self.subspaces)
        mask[index[:, :, None], index[:, None, :]] = 1
        return mask.to(like)

    def _identity(self, weights: Tensors) -> Tensor:
        like = weights[self.members[0].slot]
        return torch.diag_embed(like.new_ones(len(like), self.heads, self.head_dim))


def pair_sums(values: Tensor) -> Tensor:
    """`l_i + l_j`, with a floor for pairs of dead directions."""
    precision = torch.finfo(values.dtype)
    floor = 10 * precision.eps * values.amax(-1)[..., None, None] + precision.tiny
    return torch.maximum(values[..., :, None] + values[..., None, :], floor)


def averaging_over(together: Tensor) -> Tensor:
    """The matrix that averages over groups, and leaves coordinates in no group alone."""
    together = torch.diagonal_scatter(together, torch.ones_like(together[..., 0]), 0, -2, -1)
    return together / together.sum(-1, keepdim=True)
