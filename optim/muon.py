"""Muon, lifted."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .ddc import check_choice, check_range
from .gauges import Gauge
from .matrix import LrAdjustment, MatrixDDC, MatrixRule
from .rule import Pool, Settings, State
from .sharing import Pending, shared

QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s coefficients, as in torch.optim.Muon
GRAM_STEPS = 3  # more in a row would let round-off in G grow out of bounds under TF32

NsPrecision = Literal["auto", "float32"]


def newton_schulz(matrices: Tensor, steps: int, dtype: torch.dtype | None = None) -> Tensor:
    """Push the singular values of [n, rows, columns] towards 1: `X <- (a + bG + cG^2) X`.

    For a wide X, several steps are taken on the small `G = X X^T` alone, and applied at once.
    """
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return newton_schulz(matrices.mT, steps, dtype).mT
    a, b, c = QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    x = x.to(dtype or x.dtype)

    def terms(gram: Tensor) -> Tensor:
        """`bG + cG^2`. The `a` is added inside products, which sum in float32."""
        return torch.baddbmm(gram, gram, gram, beta=b, alpha=c)

    run = GRAM_STEPS if columns >= 2 * rows else 1
    for left in range(steps, 0, -run):
        product = terms(gram := x @ x.mT)
        if min(run, left) == 1:
            x = torch.baddbmm(x, product, x, beta=a)
            continue
        product.diagonal(dim1=1, dim2=2).add_(a)
        for _ in range(min(run, left) - 1):
            product = torch.baddbmm(product, terms(product @ gram @ product.mT), product, beta=a)
        x = product @ x
    return x.to(matrices.dtype)


def check_newton_schulz(ns_steps: int, ns_precision: NsPrecision) -> None:
    check_range("ns_steps", ns_steps, 1)
    check_choice("ns_precision", ns_precision, get_args(NsPrecision))


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices natively, and does not just emulate that."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_dtype_(like: Tensor, settings: Settings) -> None:
    """Resolve `ns_precision` into `ns_dtype`, for gradients `like` these."""
    fast = settings["ns_precision"] == "auto" and like.dtype == torch.float32
    settings["ns_dtype"] = torch.bfloat16 if fast and has_bfloat16(like.device) else like.dtype


class Muon(MatrixRule):
    def start(self, like: Tensor, settings: Settings) -> State:
        choose_dtype_(like, settings)
        return {}

    def whiten(
        self, momentum: Tensor, grad: Tensor, state: State, settings: Settings, pool: Pool
    ) -> Tensor | Pending:
        steps, dtype = settings["ns_steps"], settings["ns_dtype"]
        return shared(lambda part: newton_schulz(part, steps, dtype), momentum)


class DDCMuon(MatrixDDC):
    """Muon on hidden matrices and AdamW on the rest, both run in the frame of every gauge.

    With `gauges=[]` the hidden matrices follow `torch.optim.Muon`, whose settings these are.

    Example:
        >>> optimizer = DDCMuon(param_groups(model), gauges, lr=1e-2, weight_decay=0.1)

    Args:
        params: Parameter groups with roles, from `param_groups`.
        gauges: The symmetries to respect.
        lr: Learning rate.
        weight_decay: Decoupled weight decay.
        momentum: Decay rate of the matrices' momentum.
        nesterov: Whether to look ahead along the momentum.
        ns_steps: Newton-Schulz iterations.
        ns_precision: `auto` runs them in bfloat16 where the hardware has it, as torch's Muon always
            does. Float64 parameters keep their own precision.
        adjust_lr_fn: A matrix's step is multiplied by `sqrt(max(1, rows / columns))` under
            `original`, and sized like an AdamW step under `match_rms_adamw`.
        adam_lr_factor: Multiplies the rate of the parameters that Adam handles.
        betas: Adam's decay rates.
        eps: Adam's epsilon.
        **options: How gauges are treated; see `DDC`.
    """

    rule = Muon()

    def __init__(
        self,
        params: ParamsT,
        gauges: Sequence[Gauge] | None = None,
        *,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_precision: NsPrecision = "auto",
        adjust_lr_fn: LrAdjustment = "original",
        adam_lr_factor: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        check_newton_schulz(ns_steps, ns_precision)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "ns_precision": ns_precision,
            "adjust_lr_fn": adjust_lr_fn,
            "adam_lr_factor": adam_lr_factor,
            "betas": betas,
            "eps": eps,
        }
        super().__init__(params, gauges, defaults, **options)
