"""AdamW, lifted."""

from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from .ddc import DDC
from .gauges import Gauge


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
