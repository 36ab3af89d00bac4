"""Watch digits arrange themselves round a circle."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure
from torch import Tensor

from . import figures
from .measures.ordinal import principal_components
from .protocols import Prototyped, require
from .scheduled import ScheduledCallback


class LatentGeometry(ScheduledCallback):
    """Follows a JEPA's class prototypes and its predictor's angles.

    `latent/nearest_cosine` is the mean cosine of a prototype with its nearest other one.
    `latent/angle_error` is the mean distance, in radians, of an angle from the nearest multiple of
    a tenth of a turn: only there do ten steps return to the start.

    Args:
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
        figures_every: Draw figures at multiples of this step, besides at the end.
    """

    option = "latent"
    better: ClassVar = {"latent/angle_error": "lower"}

    def __init__(
        self,
        every: int | None = None,
        per_decade: int | None = None,
        figures_every: int | None = None,
    ) -> None:
        super().__init__(every, per_decade, figures_every)
        self._angles: dict[int, Tensor] = {}  # by step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(pl_module, Prototyped, self)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        model, values = require(module, Prototyped, self), {}
        prototypes = model.prototypes().double()
        if prototypes.any():  # there are none before the first batch
            cosines = (prototypes @ prototypes.T).fill_diagonal_(-1)
            values["latent/nearest_cosine"] = float(cosines.amax(1).mean())
        if (angles := model.angles()) is not None:
            self._angles[trainer.global_step] = angles.detach().cpu().clone()
            notch = 2 * torch.pi / len(prototypes)
            values["latent/angle_error"] = float(
                (angles - (angles / notch).round() * notch).abs().mean()
            )
        return values

    def figures(self, trainer: Trainer, module: LightningModule) -> Iterator[tuple[str, Figure]]:
        prototypes = require(module, Prototyped, self).prototypes().double().cpu()
        yield (
            "prototypes",
            figures.prototype_ring(*principal_components(prototypes), prototypes @ prototypes.T),
        )
        if self._angles:
            history = torch.stack(list(self._angles.values()))
            yield "angles", figures.angle_history(list(self._angles), history, len(prototypes))

    def state_dict(self) -> dict[str, Any]:
        return {"angles": self._angles}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._angles = state_dict["angles"]
