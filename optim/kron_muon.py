"""Muon between Kronecker whiteners, lifted."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .ddc import check_positive, check_range
from .gauges import Gauge
from .linalg import inverse_powers, relative
from .matrix import (
    ADAMW_RMS,
    MatrixDDC,
    MatrixRule,
    as_matrices,
    has_experts,
    identities,
    sides,
)
from .muon import NsPrecision, check_newton_schulz, choose_dtype_, newton_schulz
from .rule import Pool, Rule, Settings, State, adam_direction
from .sharing import Pending, shared, then

SIDES = ("left", "right")


class KronMuon(MatrixRule):
    """Its state has, for each side of each matrix, a factor and two of its inverse roots.

    The first root whitens the step. The second, `factor^(-1/2)`, whitens the gradient from which
    the other side's factor is estimated. A long side keeps only their diagonals, as one row, and
    renews them at every step.
    """

    early_refreshes = 4  # the first gradients say little about the later ones

    def start(self, like: Tensor, settings: Settings) -> State:
        choose_dtype_(like, settings)
        state, full = {}, identities(like, settings)
        leading = like.shape[: 1 + has_experts(like, settings)]
        for side, size in zip(SIDES, as_matrices(like, settings).shape[1:], strict=True):
            identity = full[side] if side in full else like.new_ones(*leading, 1, size)
            state[f"{side}_factor"] = torch.zeros_like(identity)
            state[f"{side}_roots"] = torch.stack([identity, identity], -3)
        return state

    def refresh_(
        self, grad: Callable[[], Tensor], state: State, settings: Settings
    ) -> list[Tensor | Pending]:
        beta, powers = settings["factor_beta"], (settings["power"], 0.5)

        def renewed(roots: Tensor, factor: Tensor) -> Tensor:
            fresh = inverse_powers(factor, powers, settings["damping"])
            return roots if fresh is None else torch.stack(fresh, 1)

        matrices = as_matrices(grad(), settings)
        grams = {side: _gram(side, matrices, state) for side in sides(matrices, settings)}
        pending = []
        for side, gram in grams.items():
            # With the coming gradient, so that the first step is whitened too.
            factor = _factor(state, side).lerp(gram, 1 - beta)
            roots = _roots(state, side)
            pending.append(then(shared(renewed, roots, factor), roots.copy_))
        return pending

    def whiten(
        self, momentum: Tensor, grad: Tensor, state: State, settings: Settings, pool: Pool
    ) -> Tensor | Pending:
        dtype = settings["ns_dtype"]

        def direction(momentum: Tensor, left: Tensor, right: Tensor) -> Tensor:
            # Not in bfloat16: the iteration and the roots would magnify the momentum's round-off.
            whitened = _between(left, momentum, right)
            polar = newton_schulz(whitened, settings["ns_steps"], dtype)
            step = _between(left.to(dtype), polar.to(dtype), right.to(dtype))
            return _with_norm(step.to(polar.dtype), _norm(polar))

        _update_factors_(grad, state, settings, pool)
        return shared(direction, momentum, *(_roots(state, s)[:, 0] for s in SIDES))


class OrthogonalAdam(Rule):
    """Adam's direction with its singular values brought near each other, and never made longer."""

    moments: ClassVar = {"exp_avg": 1, "exp_avg_sq": 2}

    def start(self, like: Tensor, settings: Settings) -> State:
        choose_dtype_(like, settings)
        return {}

    def rate(self, settings: Settings) -> Tensor:
        return settings["lr"] * settings["adam_lr_factor"]

    def direction(
        self, grad: Tensor, state: State, settings: Settings, step: Tensor, pool: Pool
    ) -> Tensor | Pending:
        def direction(adam: Tensor) -> Tensor:
            polar = newton_schulz(adam, settings["ns_steps"], settings["ns_dtype"])
            like_muon = _norm(polar) * (ADAMW_RMS * max(adam.shape[1:]) ** 0.5)
            return _with_norm(polar, like_muon.minimum(_norm(adam)))

        adam = adam_direction(grad, state["exp_avg"], state["exp_avg_sq"], settings, step, pool)
        rows = next((size for size in grad.shape[1:] if size > 1), 1)  # as in [1, tokens, width]
        found = shared(direction, adam.reshape(len(grad), rows, -1))
        return then(found, lambda matrices: matrices.reshape(grad.shape))


def _update_factors_(grad: Tensor, state: State, settings: Settings, pool: Pool) -> None:
    full, weight = sides(grad, settings), 1 - settings["factor_beta"]
    for side in full:
        _factor(state, side).lerp_(_gram(side, grad, state), weight)
    for side in (side for side in SIDES if side not in full):
        squares = pool(_whitened_across(side, grad, state).square())
        diagonal = (squares.mT if side == "left" else squares).sum(1, keepdim=True)
        damped = relative(_factor(state, side).lerp_(diagonal, weight)) + settings["damping"]
        _roots(state, side).copy_(torch.stack([damped ** -settings["power"], damped.rsqrt()], 1))


def _gram(side: str, grad: Tensor, state: State) -> Tensor:
    """`G R^-1 G^T` or `G^T L^-1 G`. Not in bfloat16, which would hide the small eigenvalues."""
    whitened = _whitened_across(side, grad, state)
    return whitened @ whitened.mT if side == "left" else whitened.mT @ whitened


def _whitened_across(side: str, grad: Tensor, state: State) -> Tensor:
    """The gradient, whitened on the other side."""
    other = "right" if side == "left" else "left"
    return _times(other, _roots(state, other)[:, 1], grad)


def _between(left: Tensor, matrices: Tensor, right: Tensor) -> Tensor:
    return _times("right", right, _times("left", left, matrices))


def _times(side: str, root: Tensor, matrices: Tensor) -> Tensor:
    if root.shape[1] == 1:  # a diagonal
        return matrices * (root.mT if side == "left" else root)
    return root @ matrices if side == "left" else matrices @ root


def _factor(state: State, side: str) -> Tensor:
    return state[f"{side}_factor"].flatten(0, -3)  # [matrices, size, size]


def _roots(state: State, side: str) -> Tensor:
    return state[f"{side}_roots"].flatten(0, -4)  # [matrices, 2, size, size]


def _norm(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def _with_norm(matrices: Tensor, norm: Tensor) -> Tensor:
    return matrices * (norm / _norm(matrices).clamp_min(torch.finfo(matrices.dtype).tiny))


class DDCKronMuon(MatrixDDC):
    """Muon with the gradient's covariance taken out of both sides, run in the frame of every gauge.

    A hidden matrix moves along `L^-a polar(L^-a M R^-a) R^-a`. M is the momentum, and L and R are
    running means of `G R^-1 G^T` and `G^T L^-1 G`, as in KL-Shampoo (arXiv 2509.03378). Embeddings
    and heads move along the polar factor of Adam's direction, and vectors follow AdamW.

    Example:
        >>> optimizer = DDCKronMuon(param_groups(model), gauges, lr=2e-2, weight_decay=0.1)

    Args:
        params: Parameter groups with roles, from `param_groups`.
        gauges: The symmetries to respect.
        lr: Learning rate, in AdamW's units: a matrix's step has the size of Muon's under
            `match_rms_adamw`. The best rate is up to 2.5 times Muon's.
        weight_decay: Decoupled weight decay.
        momentum: Decay rate of the hidden matrices' momentum.
        nesterov: Whether to look ahead along the momentum.
        power: The `a` above. At 0 the hidden matrices follow Muon.
        factor_beta: Decay rate of L and R.
        damping: Added to the eigenvalues of L and R, relative to their mean.
        max_dim: A longer side keeps only the diagonal of its factor, with one value for each head.
        max_aspect: So does a side that is more than this many times as long as the other.
        ns_steps: Newton-Schulz iterations.
        ns_precision: As in `DDCMuon`. It also applies to the outer products with the roots.
        adam_lr_factor: Multiplies the rate of embeddings, heads and vectors.
        betas: Adam's decay rates.
        eps: Adam's epsilon.
        **options: How gauges are treated; see `DDC`. `refresh_every` also paces the roots.
    """

    rule = KronMuon()
    _outer = OrthogonalAdam()

    def __init__(
        self,
        params: ParamsT,
        gauges: Sequence[Gauge] | None = None,
        *,
        lr: float = 3e-2,
        weight_decay: float = 0.1,
        momentum: float = 0.8,
        nesterov: bool = True,
        power: float = 0.2,
        factor_beta: float = 0.9,
        damping: float = 1e-3,
        max_dim: int = 2048,
        max_aspect: float = 2.0,
        ns_steps: int = 5,
        ns_precision: NsPrecision = "auto",
        adam_lr_factor: float = 1.0,
        betas: tuple[float, float] = (0.8, 0.95),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        check_range("power", power, 0, 1)
        check_range("factor_beta", factor_beta, 0, 1)
        check_positive("damping", damping)
        check_range("max_dim", max_dim, 0)
        check_range("max_aspect", max_aspect, 1)
        check_newton_schulz(ns_steps, ns_precision)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "power": power,
            "factor_beta": factor_beta,
            "damping": damping,
            "max_dim": max_dim,
            "max_aspect": max_aspect,
            "ns_steps": ns_steps,
            "ns_precision": ns_precision,
            "adjust_lr_fn": "match_rms_adamw",
            "adam_lr_factor": adam_lr_factor,
            "betas": betas,
            "eps": eps,
        }
        super().__init__(params, gauges, defaults, **options)

    def rule_for(self, group: dict[str, Any]) -> Rule:
        return self._outer if group["role"] == "embedding" else super().rule_for(group)
