"""Three more ways to make a second moment commute with the rotations of a head."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..gauges import Rotation
from ..gauges.member import Member, Tensors
from ..linalg import inverse_powers
from ..rule import State

if TYPE_CHECKING:
    from ..step import Step

DEAD_EIGENVALUE = 1e-6  # relative to the largest
HEAD_MATRIX_DAMPING = 1e-2


class BodyFrameTopK(Rotation):
    """The paper's construction: nothing is pooled, and dead directions get momentum only."""

    def averaging(self, state: State) -> None:
        return None

    def leave_(self, step: "Step", state: State) -> None:
        values = state["values"]
        dead = values <= DEAD_EIGENVALUE * values.amax(-1, keepdim=True)
        dead = (dead * state["_mask"].diagonal())[:, :, None, :, None]
        for m in step.by_coordinate(self):
            clock, update = step.clocks[m.slot], step.updates[m.slot]
            first = next(name for name, power in clock.rule.moments.items() if power == 1)
            plain = -clock.rule.rate(clock.settings) * step.moments[m.slot][first]
            mixed = self.split(m, update).lerp(self.split(m, plain), dead)
            step.updates[m.slot] = m.join(mixed, update)
        super().leave_(step, state)


class HeadScalar(Rotation):
    """One second moment for each head of each member."""

    def coordinates(self, member: Member) -> dict[str, str]:
        return {}

    def enter_(self, step: "Step", state: State) -> None:
        for m in step.by_coordinate(self):
            step.pools[m.slot].append(partial(self._mean_by_head, m))

    def _mean_by_head(self, member: Member, square: Tensor) -> Tensor:
        heads = self.split(member, square)
        return member.join(heads.mean((3, 4), True).expand_as(heads), square)


class HeadMatrix(HeadScalar):
    """The inverse root of each head's `E[g g^T]`: its trace every step, its shape at refreshes.

    A bias has too few columns to estimate a matrix from, and keeps the scalar.
    """

    def start(self, weights: Tensors) -> State:
        state = super().start(weights)
        for index, m in enumerate(self.members):
            if weights[m.slot].ndim > 2:
                ones = torch.ones_like(self.split(m, weights[m.slot])[..., 0])
                state[f"root{index}"] = torch.diag_embed(ones)
                state[f"moment{index}"] = torch.zeros_like(state[f"root{index}"])
        return state

    def refresh_(
        self, weights: Tensors, state: State, moments: Sequence[tuple[Member, Tensor, int]]
    ) -> None:
        super().refresh_(weights, state, moments)
        for index in range(len(self.members)):
            if f"root{index}" in state:
                roots = inverse_powers(state[f"moment{index}"], [0.5], HEAD_MATRIX_DAMPING)
                if roots is not None:
                    state[f"root{index}"].copy_(roots[0])

    def enter_(self, step: "Step", state: State) -> None:
        super().enter_(step, state)
        for index, m in self._matrices(step, state):
            heads = self.split(m, step.grads[m.slot])
            beta = step.clocks[m.slot].settings.get("betas", (0.9, 0.999))[1]
            state[f"moment{index}"].lerp_(heads @ heads.mT, 1 - beta)

    def leave_(self, step: "Step", state: State) -> None:
        for index, m in self._matrices(step, state):
            update = step.updates[m.slot]
            step.updates[m.slot] = m.join(state[f"root{index}"] @ self.split(m, update), update)

    def _matrices(self, step: "Step", state: State) -> list[tuple[int, Member]]:
        stepped = step.by_coordinate(self)
        return [(i, m) for i, m in enumerate(self.members) if m in stepped and f"root{i}" in state]
