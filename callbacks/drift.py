"""Watch the weights move along their gauge orbits."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from ..optim import Gauge
from .measures.drift import Origin, Position, drift, leak, origin, positions
from .protocols import inputs_of, symmetries_of
from .scheduled import ScheduledCallback


class GaugeDrift(ScheduledCallback):
    """Logs `gauge/<kind>/drift` since step 0, and `gauge/<kind>/leak` of the latest update.

    It watches every gauge that the model has, under any optimizer.

    Args:
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
    """

    option = "drift"
    headlines = (
        ("drift", "{gauge/rescale/drift:.1e} along the rescale gauge"),
        ("drift", "{gauge/norm_scale/drift:.1e} along the norm-scale gauge"),
    )
    better: ClassVar = {"gauge/*": "lower"}

    def __init__(self, every: int | None = None, per_decade: int | None = None) -> None:
        super().__init__(every, per_decade)
        self._gauges: Sequence[Gauge] = ()
        self._origin: Origin | None = None
        self._before: list[Position] | None = None

    def on_first_batch(self, trainer: Trainer, module: LightningModule, batch: Any) -> None:
        self._gauges = symmetries_of(module, inputs_of(batch))
        if trainer.state.fn == "fit":
            here = origin(positions(self._gauges))
            if self._origin is None or _shapes(self._origin) != _shapes(here):  # as in a branch
                self._origin = here

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        step = trainer.global_step + 1
        due = self.is_due(step) or step == trainer.max_steps
        self._before = positions(self._gauges) if due else None

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        now, before, self._before = positions(self._gauges), self._before, None
        drifts = drift(self._origin, now) if self._origin else {}
        leaks = leak(before, now) if before else {}
        return {f"gauge/{kind}/drift": value for kind, value in drifts.items()} | {
            f"gauge/{kind}/leak": value for kind, value in leaks.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {"origin": self._origin}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._origin = state_dict["origin"]


def _shapes(start: Origin) -> list[list[tuple[int, ...]]]:
    return [[tuple(tensor.shape) for tensor in tensors] for tensors in start]
