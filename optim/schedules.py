"""Learning-rate schedules."""

import math
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .ddc import check_choice, check_range
from .errors import GaugeError


class WarmupDecay(LRScheduler):
    """A linear warm-up, a plateau, and a decay that reaches zero as training ends.

    Args:
        optimizer: Any optimizer.
        warmup_steps: Length of the warm-up.
        decay_fraction: The share of training, at its end, that the decay takes.
        shape: The decay's shape.
        total_steps: Length of training. gaugelab's modules fill it in from the trainer.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int = 0,
        decay_fraction: float = 1.0,
        shape: Literal["linear", "cosine"] = "linear",
        total_steps: int | None = None,
    ) -> None:
        check_range("warmup_steps", warmup_steps, 0)
        check_choice("shape", shape, ("linear", "cosine"))
        if not 0 <= decay_fraction <= 1:
            raise GaugeError(f"decay_fraction must be between 0 and 1, not {decay_fraction}.")
        self.warmup_steps = warmup_steps
        self.decay_fraction = decay_fraction
        self.shape = shape
        self.total_steps = total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch
        factor = min(1.0, (step + 1) / max(1, self.warmup_steps))
        if step > 0 and self.decay_fraction > 0:
            if self.total_steps is None:
                raise GaugeError("WarmupDecay needs total_steps, or the trainer's max_steps.")
            left = (self.total_steps - step) / (self.decay_fraction * self.total_steps)
            left = min(1.0, max(0.0, left))
            factor *= left if self.shape == "linear" else math.sin(math.pi / 2 * left) ** 2
        return [base * factor for base in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume at the saved step of *this* schedule, so that a run can be made longer."""
        super().load_state_dict({**state_dict, "total_steps": self.total_steps})
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr
