"""Shampoo, lifted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .ddc import check_positive, check_range
from .gauges import Gauge
from .linalg import inverse_powers
from .matrix import LrAdjustment, MatrixDDC, MatrixRule, as_matrices, identities, sides
from .rule import Pool, Settings, State
from .sharing import Pending, shared, then


class Shampoo(MatrixRule):
    """Its state has a factor and that factor's inverse root for each side of each matrix."""

    def start(self, like: Tensor, settings: Settings) -> State:
        state = {}
        for name, root in identities(like, settings).items():
            state |= {f"{name}_root": root, f"{name}_factor": torch.zeros_like(root)}
        return state

    def refresh_(
        self, grad: Callable[[], Tensor], state: State, settings: Settings
    ) -> list[Tensor | Pending]:
        found, beta = sides(as_matrices(grad(), settings), settings), settings["shampoo_beta"]

        def renewed(root: Tensor, factor: Tensor, side: Tensor) -> Tensor:
            factor = factor.baddbmm(side, side.mT, beta=beta, alpha=1 - beta)  # as the step will
            fresh = inverse_powers(factor, [1 / (2 * len(found))], settings["damping"])
            return root if fresh is None else fresh[0]

        pending = []
        for name, side in found.items():
            root, factor = _root_and_factor(state, name)
            pending.append(then(shared(renewed, root, factor, side), root.copy_))
        return pending

    def whiten(
        self, momentum: Tensor, grad: Tensor, state: State, settings: Settings, pool: Pool
    ) -> Tensor | Pending:
        beta, roots = settings["shampoo_beta"], {}
        for name, side in sides(grad, settings).items():
            roots[name], factor = _root_and_factor(state, name)
            factor.baddbmm_(side, side.mT, beta=beta, alpha=1 - beta)

        def direction(momentum: Tensor, *own_roots: Tensor) -> Tensor:
            for name, root in zip(roots, own_roots, strict=True):
                momentum = root @ momentum if name == "left" else momentum @ root
            norm = momentum.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
            return momentum * (min(grad.shape[1:]) ** 0.5 / norm)

        return shared(direction, momentum, *roots.values())


def _root_and_factor(state: State, side: str) -> tuple[Tensor, Tensor]:
    return state[f"{side}_root"].flatten(0, -3), state[f"{side}_factor"].flatten(0, -3)


class DDCShampoo(MatrixDDC):
    """Shampoo on hidden matrices and AdamW on the rest, both run in the frame of every gauge.

    The direction is `L^(-1/4) M R^(-1/4)`, with M the momentum and L and R running means of
    `G G^T` and `G^T G` (Gupta et al., arXiv 1802.09568). It is given the Frobenius norm of an
    orthogonal matrix, so Muon's learning rates carry over. Grafting from Adam, or cutting a matrix
    into blocks, would not commute with rotations.

    Example:
        >>> optimizer = DDCShampoo(param_groups(model), gauges, lr=1e-2, weight_decay=0.1)

    Args:
        params: Parameter groups with roles, from `param_groups`.
        gauges: The symmetries to respect.
        lr: Learning rate.
        weight_decay: Decoupled weight decay.
        momentum: Decay rate of the matrices' momentum.
        nesterov: Whether to look ahead along the momentum.
        shampoo_beta: Decay rate of L and R.
        damping: Added to the eigenvalues of L and R, relative to their mean.
        max_dim: A longer side is not preconditioned; the other then takes the power -1/2.
        adjust_lr_fn: As in `DDCMuon`.
        adam_lr_factor: Multiplies the rate of the parameters that Adam handles.
        betas: Adam's decay rates.
        eps: Adam's epsilon.
        **options: How gauges are treated; see `DDC`. `refresh_every` also paces the roots.
    """

    rule = Shampoo()

    def __init__(
        self,
        params: ParamsT,
        gauges: Sequence[Gauge] | None = None,
        *,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        shampoo_beta: float = 0.95,
        damping: float = 1e-3,
        max_dim: int = 2048,
        adjust_lr_fn: LrAdjustment = "original",
        adam_lr_factor: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        check_range("shampoo_beta", shampoo_beta, 0, 1)
        check_positive("damping", damping)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "shampoo_beta": shampoo_beta,
            "damping": damping,
            "max_dim": max_dim,
            "adjust_lr_fn": adjust_lr_fn,
            "adam_lr_factor": adam_lr_factor,
            "betas": betas,
            "eps": eps,
        }
        super().__init__(params, gauges, defaults, **options)
