"""Adam's rule, and the coordinates in which it commutes with the rotations of a head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .gauges import RopeRotation, Rotation
from .gauges.action import Member
from .linalg import inverse_root

State = dict[str, Tensor]
Settings = dict[str, Any]  # a parameter group
Construction = Literal["body_frame", "body_frame_topk", "head_scalar", "head_matrix"]

CLUSTER_GAP = 1e-3  # eigenvalues closer than this, relative to the largest, are one cluster
DEAD_EIGENVALUE = 1e-6  # relative to the largest
HEAD_MATRIX_DAMPING = 1e-2


def buffer(state: State, name: str, like: Tensor) -> Tensor:
    """`state[name]`, which starts as zeros."""
    if name not in state:
        state[name] = torch.zeros_like(like, memory_format=torch.contiguous_format)
    return state[name]


def adam_(
    target: Tensor,
    grad: Tensor,
    state: State,
    settings: Settings,
    step: int,
    heads: Sequence["Coordinates"] = (),
) -> Tensor:
    """`target -= lr * m / (sqrt(v) + eps)`, with the moments in the `heads`' coordinates."""
    (beta1, beta2), lr, eps = settings["betas"], settings["lr"], settings["eps"]
    for head in heads:
        grad = head.enter(grad)
    grad = grad.contiguous()
    first, second = buffer(state, "exp_avg", grad), buffer(state, "exp_avg_sq", grad)
    if not heads:  # torch's kernel does it in one pass over memory, where all is contiguous
        moved, count = target.contiguous(), grad.new_full((), step, dtype=torch.float32)
        rates = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": 0.0}
        tensors = [moved], [grad], [first], [second], [], [count]
        torch._fused_adam_(*tensors, **rates, amsgrad=False, maximize=False)
        return target.copy_(moved)

    square = grad * grad
    for head in heads:
        square = head.pool(square)
    first.lerp_(grad, 1 - beta1)
    second.lerp_(square, 1 - beta2)
    correction = (1 - beta2**step) ** 0.5
    denominator = torch.sqrt(second, out=square.contiguous()).add_(eps * correction)
    direction = torch.div(first, denominator, out=denominator)
    for head in reversed(heads):
        direction = head.leave(direction)
    return target.sub_(direction.mul_(lr * correction / (1 - beta1**step)))


@dataclass
class Coordinates:
    """How Adam sees one member of a rotation gauge during one step."""

    action: Rotation
    member: Member
    shared: State  # the gauge's: `values` and `basis` from its last refresh
    state: State  # the member's
    settings: Settings
    refresh: bool

    def enter(self, grad: Tensor) -> Tensor:
        return grad

    def pool(self, square: Tensor) -> Tensor:
        """Average the squared gradient over coordinates that the frame cannot tell apart."""
        return square

    def leave(self, direction: Tensor) -> Tensor:
        return direction

    def carry_(self, basis: Tensor) -> None:
        """Re-express the moments in `basis`, which is about to replace the shared one."""

    def _times(self, matrix: Tensor, tensor: Tensor) -> Tensor:
        return self.action.times(matrix, self.member, tensor)


class Planes(Coordinates):
    """The RoPE torus: the two coordinates of a plane share a second moment."""

    def pool(self, square: Tensor) -> Tensor:
        return self._times(_averaging(self.action.mask(square))[None, None], square)


class Eigenbasis(Coordinates):
    """Per coordinate in the eigenbasis of the head's Gram matrix."""

    def enter(self, grad: Tensor) -> Tensor:
        return self._times(self.shared["basis"].mT, grad)

    def leave(self, direction: Tensor) -> Tensor:
        return self._times(self.shared["basis"], direction)

    def carry_(self, basis: Tensor) -> None:
        if "exp_avg" in self.state:
            change = basis.mT @ self.shared["basis"]
            first, second = self.state["exp_avg"], self.state["exp_avg_sq"]
            first.copy_(self._times(change, first))
            second.copy_(self._times(change.square(), second))


class BodyFrame(Eigenbasis):
    """Eigenvectors of near-equal eigenvalues are arbitrary, so each cluster shares its moment."""

    def pool(self, square: Tensor) -> Tensor:
        values = self.shared["values"]
        gaps = values.diff(prepend=values[..., :1]).abs()
        cluster = (gaps > CLUSTER_GAP * values.amax(-1, keepdim=True)).cumsum(-1)
        together = (cluster[..., :, None] == cluster[..., None, :]) * self.action.mask(values)
        averaging = _averaging(together)
        if self.refresh:  # What was carried into the new basis is pooled like what follows it.
            second = buffer(self.state, "exp_avg_sq", square)
            second.copy_(self._times(averaging, second))
        return self._times(averaging, square)


class BodyFrameTopK(Eigenbasis):
    """The paper's construction: nothing is pooled, and dead directions get momentum only."""

    def leave(self, direction: Tensor) -> Tensor:
        values = self.shared["values"]
        dead = values <= DEAD_EIGENVALUE * values.amax(-1, keepdim=True)
        dead = (dead * self.action.mask(values).diagonal())[:, :, None, :, None]
        adapted, plain = (
            self.action.split(self.member, x) for x in (direction, self.state["exp_avg"])
        )
        return super().leave(self.action.join(self.member, adapted.lerp(plain, dead), direction))


class HeadScalar(Coordinates):
    """One second moment for each head of the member."""

    def pool(self, square: Tensor) -> Tensor:
        heads = self.action.split(self.member, square)
        return self.action.join(self.member, heads.mean((3, 4), True).expand_as(heads), square)


class HeadMatrix(HeadScalar):
    """The inverse root of each head's `E[g g^T]`: its trace every step, its shape at refreshes.

    A bias has too few columns to estimate a matrix from, and keeps the scalar.
    """

    def enter(self, grad: Tensor) -> Tensor:
        if grad.ndim > 2:
            heads = self.action.split(self.member, grad)
            outer = heads @ heads.mT
            second = buffer(self.state, f"head_moment{self.member.axis}", outer)
            second.lerp_(outer, 1 - self.settings["betas"][1])
            root = buffer(self.state, f"head_root{self.member.axis}", outer)
            if self.refresh and (new := inverse_root(second, 2, HEAD_MATRIX_DAMPING)) is not None:
                root.copy_(new)
        return grad

    def leave(self, direction: Tensor) -> Tensor:
        if direction.ndim <= 2:
            return direction
        root = self.state[f"head_root{self.member.axis}"]
        whitened = root @ self.action.split(self.member, direction)
        return self.action.join(self.member, whitened, direction)


CONSTRUCTIONS: dict[Construction, type[Coordinates]] = {
    "body_frame": BodyFrame,
    "body_frame_topk": BodyFrameTopK,
    "head_scalar": HeadScalar,
    "head_matrix": HeadMatrix,
}


def coordinates_for(action: Rotation, construction: Construction) -> type[Coordinates]:
    return Planes if isinstance(action, RopeRotation) else CONSTRUCTIONS[construction]


def _averaging(together: Tensor) -> Tensor:
    """The matrix that averages over groups, and leaves coordinates in no group alone."""
    together = torch.diagonal_scatter(together, torch.ones_like(together[..., 0]), 0, -2, -1)
    return together / together.sum(-1, keepdim=True)
