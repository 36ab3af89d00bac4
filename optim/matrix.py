"""What the matrix optimizers share: a matrix rule for hidden weights, and Adam for the rest."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor

from .adam import Adam
from .ddc import DDC, check_choice, check_range
from .errors import GaugeError
from .groups import ROLES
from .rule import Pool, Rule, Settings, State
from .sharing import Pending, then

LrAdjustment = Literal["original", "match_rms_adamw"]

ADAMW_RMS = 0.2  # the usual size of an entry of Adam's direction


class MatrixRule(Rule):
    """Momentum, brought near an orthogonal matrix. That commutes with rotations of either side."""

    moments: ClassVar = {"momentum": 1}
    commutes_with = frozenset({"rotation", "rope_rotation"})

    @abstractmethod
    def whiten(
        self, momentum: Tensor, grad: Tensor, state: State, settings: Settings, pool: Pool
    ) -> Tensor | Pending:
        """A copy of `momentum`, [matrices, rows, columns], with its singular values near 1."""

    def direction(
        self, grad: Tensor, state: State, settings: Settings, step: Tensor, pool: Pool
    ) -> Tensor | Pending:
        # torch's cyclic schedules mark a group, and set its first beta if it has one.
        beta = settings["betas"][0] if "max_momentum" in settings else settings["momentum"]
        momentum = state["momentum"].lerp_(grad, 1 - beta)
        if settings["nesterov"]:
            momentum = grad.lerp(momentum, beta)
        momentum, matrices = as_matrices(momentum, settings), as_matrices(grad, settings)
        rows, columns = matrices.shape[1:]
        if settings["adjust_lr_fn"] == "original":
            factor = max(1, rows / columns) ** 0.5
        else:
            factor = ADAMW_RMS * max(rows, columns) ** 0.5

        def pool_matrices(squares: Tensor) -> Tensor:
            return pool(squares.reshape(grad.shape)).reshape(squares.shape)

        whitened = self.whiten(momentum, matrices, state, settings, pool_matrices)
        return then(whitened, lambda found: found.mul_(factor).reshape(grad.shape))


class AdamBeside(Adam):
    """AdamW at a multiple of the matrices' rate, for its step and its decay alike."""

    def rate(self, settings: Settings) -> Tensor:
        return settings["lr"] * settings["adam_lr_factor"]


class MatrixDDC(DDC):
    """Gives its `rule` to the groups whose role is `hidden`, and Adam to the others."""

    _adam = AdamBeside()

    def rule_for(self, group: dict[str, Any]) -> Rule:
        return self.rule if group["role"] == "hidden" else self._adam

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "role" not in param_group:
            raise GaugeError(
                f"{type(self).__name__} must tell hidden matrices from embeddings and heads. Pass "
                f"param_groups(model), or give each parameter group a 'role' from {ROLES}."
            )
        super().add_param_group(param_group)
        check_choice("role", param_group["role"], ROLES)
        check_choice("adjust_lr_fn", param_group["adjust_lr_fn"], get_args(LrAdjustment))
        check_range("momentum", param_group["momentum"], 0, 1)
        check_range("adam_lr_factor", param_group["adam_lr_factor"], 0)
        if param_group["role"] == "hidden" and any(p.ndim < 2 for p in param_group["params"]):
            raise GaugeError("The role 'hidden' is for matrices; give vectors the role 'vector'.")


def as_matrices(stacked: Tensor, settings: Settings) -> Tensor:
    """[matrices, rows, columns]: one for each expert, and a convolution as [out, in * kernel]."""
    return stacked.flatten(0, 1) if has_experts(stacked, settings) else stacked.flatten(2)


def has_experts(stacked: Tensor, settings: Settings) -> bool:
    return settings.get("experts", False) and stacked.ndim == 4


def sides(matrices: Tensor, settings: Settings) -> dict[str, Tensor]:
    """The matrices with each side that is short enough to precondition as their rows."""
    both = {"left": matrices, "right": matrices.mT}
    limit = min(settings["max_dim"], settings.get("max_aspect", math.inf) * min(matrices.shape[1:]))
    return {name: side for name, side in both.items() if side.shape[1] <= limit}


def identities(like: Tensor, settings: Settings) -> dict[str, Tensor]:
    """An identity matrix for each of those sides, [n, size, size] or [n, experts, size, size]."""
    leading = like.shape[: 1 + has_experts(like, settings)]
    return {
        name: torch.diag_embed(like.new_ones(*leading, side.shape[1]))
        for name, side in sides(as_matrices(like, settings), settings).items()
    }
