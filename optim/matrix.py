"""What Muon and Shampoo share: a matrix rule for hidden weights, and Adam for the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from .ddc import DDC, check_choice, check_range
from .errors import GaugeError
from .groups import ROLES
from .moments import Coordinates, Settings, State, adam_, buffer

LrAdjustment = Literal["original", "match_rms_adamw"]


class MatrixDDC(DDC, ABC):
    """Routes parameters by their group's `role`. Matrix rules already commute with rotations."""

    @abstractmethod
    def whiten(
        self, momentum: Tensor, grad: Tensor, state: State, settings: Settings, step: int
    ) -> Tensor:
        """A copy of `momentum`, [n, rows, columns], with its singular values brought near 1."""

    def descend_(
        self,
        target: Tensor,
        grad: Tensor,
        state: State,
        settings: Settings,
        step: int,
        heads: Sequence[Coordinates],
    ) -> Tensor:
        if settings["role"] != "hidden":
            settings = settings | {"lr": settings["lr"] * settings["adam_lr_factor"]}
            return adam_(target, grad, state, settings, step, heads)
        matrix = grad.flatten(2)  # a convolution is [out, in * kernel]
        momentum = buffer(state, "momentum", matrix).lerp_(matrix, 1 - settings["momentum"])
        if settings["nesterov"]:
            momentum = matrix.lerp(momentum, settings["momentum"])
        rows, columns = matrix.shape[1:]
        if settings["adjust_lr_fn"] == "original":
            factor = max(1, rows / columns) ** 0.5
        else:
            factor = 0.2 * max(rows, columns) ** 0.5
        direction = self.whiten(momentum, matrix, state, settings, step).reshape(grad.shape)
        return target.sub_(direction.mul_(settings["lr"] * factor))

    def shared(self, function: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
        """`function` of some [n, ...] tensors, shaped like the first; each rank does its part."""
        if not self.share_work:
            return function(*stacks)
        mine = slice(dist.get_rank(), None, dist.get_world_size())
        result = torch.zeros_like(stacks[0], memory_format=torch.contiguous_format)
        if len(result[mine]):
            result[mine] = function(*(stack[mine] for stack in stacks))
        dist.all_reduce(result)  # adding zeros is exact, so every rank ends with the same bits
        return result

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
