"""AdamW, lifted."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .ddc import DDC
from .gauges import Gauge
from .rule import Pool, Rule, Settings, State, adam_direction, unpooled
from .sharing import Pending


class Adam(Rule):
    """`m / (sqrt(v) + eps)`. Where it can, torch's kernel does that in one pass over memory."""

    moments: ClassVar = {"exp_avg": 1, "exp_avg_sq": 2}
    takes_lists = True

    def direction(
        self, grad: Tensor, state: State, settings: Settings, step: Tensor, pool: Pool
    ) -> Tensor:
        return adam_direction(grad, state["exp_avg"], state["exp_avg_sq"], settings, step, pool)

    def update(
        self, grad: Tensor, state: State, settings: Settings, step: Tensor, pool: Pool
    ) -> Tensor | Pending:
        if pool is not unpooled or not _can_fuse(state["exp_avg"]):
            return super().update(grad, state, settings, step, pool)
        update = torch.zeros_like(state["exp_avg"])
        self._fused_([update], [grad], [state], settings, step, 0.0)
        return update

    def step_(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[State],
        settings: Settings,
        step: Tensor,
    ) -> None:
        fused, others = [], []
        for row in zip(weights, grads, states, strict=True):
            (fused if _can_fuse(row[0]) else others).append(row)
        if fused:
            self._fused_(*zip(*fused, strict=True), settings, step, settings["weight_decay"])  # pyright: ignore[reportCallIssue]
        for weight, grad, state in others:
            super().step_([weight], [grad], [state], settings, step)

    def _fused_(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[State],
        settings: Settings,
        step: Tensor,
        weight_decay: float,
    ) -> None:
        torch._fused_adamw_(
            list(weights),
            [grad.contiguous() for grad in grads],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [step] * len(weights),
            lr=self.rate(settings),
            beta1=settings["betas"][0],
            beta2=settings["betas"][1],
            weight_decay=weight_decay,
            eps=settings["eps"],
            amsgrad=False,
            maximize=False,
        )


def _can_fuse(like: Tensor) -> bool:
    """The kernel takes its rate in float32. A compiler fuses the plain formula by itself."""
    suits = like.dtype == torch.float32 and like.is_contiguous()
    return suits and not torch.compiler.is_compiling()


class DDCAdam(DDC):
    """AdamW that takes the same step, as a function, from every point of a gauge orbit.

    In the frame, `W <- (1 - lr * weight_decay) W - lr * m / (sqrt(v) + eps)`. With `gauges=[]`
    this is `torch.optim.AdamW`. Reference: Shirodkar, arXiv 2606.29176.

    Example:
        >>> gauges = find_gauges(model, example_input, logits=True)
        >>> optimizer = DDCAdam(model.parameters(), gauges, lr=1e-3, weight_decay=0.1)

    Args:
        params: Parameters or parameter groups.
        gauges: The symmetries to respect.
        lr: Learning rate.
        betas: Decay rates of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: Decoupled weight decay.
        **options: How gauges are treated; see `DDC`.
    """

    rule = Adam()

    def __init__(
        self,
        params: ParamsT,
        gauges: Sequence[Gauge] | None = None,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, gauges, defaults, **options)
