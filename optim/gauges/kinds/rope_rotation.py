"""The rotations of queries with keys that commute with RoPE: one angle for each of its planes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...rule import State
from ..block import Side
from ..gauge import Gauge
from ..member import Member, Tensors
from .rotation import Rotation, averaging_over, pair_sums

if TYPE_CHECKING:
    from ...discovery.gradient import Gradient


def rope_rotation(
    queries: Side, keys: Side, *, head_dim: int, interleaved: bool = False, stop: int | None = None
) -> Gauge:
    """One angle for each RoPE plane in the first `stop` coordinates of a head (default: all).

    A plane is `(2i, 2i + 1)` if `interleaved`, else `(i, i + stop / 2)`.
    """
    half = (stop or head_dim) // 2
    planes = [(2 * i, 2 * i + 1) if interleaved else (i, i + half) for i in range(half)]
    return RopeRotation.of([*queries, *keys], head_dim, planes)


@dataclass(frozen=True, eq=False)
class RopeRotation(Rotation):
    """A torus: every subspace is one plane. It needs no basis, as a plane shares a moment."""

    kind = "rope_rotation"

    @classmethod
    def propose(cls, gradient: "Gradient") -> Iterator[Gauge]:
        """Planes too slow to show in float32 look free, so the whole torus is proposed first."""
        for pair in (pair for pair in gradient.head_pairs if pair.rope_dim):
            torus = partial(rope_rotation, pair.first, pair.second, head_dim=pair.head_dim)
            if pair.interleaved:
                yield torus(interleaved=True)
            if not pair.interleaved or pair.has_free_part:
                yield torus(interleaved=pair.interleaved, stop=pair.rope_dim)

    def start(self, weights: Tensors) -> State:
        return {"_mask": self.mask(weights[self.members[0].slot])}

    def coordinates(self, member: Member) -> dict[str, str]:
        return {}

    def refresh_(
        self, weights: Tensors, state: State, moments: Sequence[tuple[Member, Tensor, int]]
    ) -> None:
        """There is nothing to renew."""

    def derive_(self, state: State) -> None:
        state["_averaging"] = averaging_over(state["_mask"]).expand(1, self.heads, -1, -1)

    def solve(self, skew: Tensor, weights: Tensors, state: State) -> Tensor:
        """On a plane `A M + M A = trace(M) A`, so this is exact at every step."""
        norms = [vector_norm(self.split(m, weights[m.slot]), dim=(2, 4)) for m in self.members]
        energies = torch.stack(norms).square_().sum(0)
        half_traces = (energies[..., None, :] * state["_mask"]).sum(-1) / 2
        return skew * state["_mask"] / pair_sums(half_traces)

    def nearest_element(self, matrices: Tensor) -> Tensor:
        """A plane may turn, but not flip."""
        a, b, c, d = matrices.flatten(-2).unbind(-1)
        angle = torch.atan2(c - b, a + d)
        cos, sin = angle.cos(), angle.sin()
        return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
