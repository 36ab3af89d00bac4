"""What changes from one step to the next, as tensors, so that a step's code never does."""

from typing import Any

from torch import Tensor

from .gauges import Block
from .rule import Rule, Settings


class Clock:
    """The rule, the settings and the step count that some parameters of one group share.

    Attributes:
        rule: The group's base rule.
        settings: The group, with its `lr` as a tensor on the parameters' device.
        runs: Whether those parameters have gradients.
        count: The number of the current step, from 1.
        step: The same as a tensor.
    """

    def __init__(self, group: dict[str, Any], rule: Rule, piece: Block, count: int) -> None:
        self.rule, self.count, self.runs = rule, count, piece.parameter.grad is not None
        self._group = group
        self._lr, self.step = (piece.parameter.new_zeros((), dtype=piece.dtype) for _ in range(2))
        # In the frame a `(1 + gain)` parameter is near zero, which decay should leave alone.
        self._fixed: Settings = {"lr": self._lr} | ({"weight_decay": 0.0} if piece.offset else {})
        self.settings: Settings = {}
        self.read_group()

    @property
    def is_early(self) -> bool:
        """Whether the rule is to be refreshed at this step, even if the frame is not."""
        return self.runs and self.count <= self.rule.early_refreshes

    def tick(self) -> None:
        self.count += self.runs
        self.step.fill_(self.count)
        self.read_group()

    def read_group(self) -> None:
        lr = self._group["lr"]
        if isinstance(lr, Tensor) and not lr.is_cpu:
            self._lr.copy_(lr.reshape(()))
        else:
            self._lr.fill_(float(lr))
        self.settings.update(self._group, **self._fixed)
        del self.settings["params"]
