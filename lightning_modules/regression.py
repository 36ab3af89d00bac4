"""A two-layer student with exactly one gauge."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from .base import GaugedModule, Scores
from .errors import ModelError


class Regression(GaugedModule):
    """Mean squared error of a network with one hidden layer.

    Args:
        features: Size of an input. The command takes this and the next from the data.
        outputs: Size of a target.
        width: Hidden units.
        hidden: `relu` has a rescale gauge; `layer_norm`, a GELU and then a LayerNorm, a norm scale.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    likelihood = "gaussian"

    def __init__(
        self,
        features: int,
        outputs: int,
        width: int = 64,
        hidden: Literal["relu", "layer_norm"] = "relu",
        **training: Any,
    ) -> None:
        super().__init__(**training)
        if width < 1:
            raise ModelError(f"width must be positive, not {width}.")
        middle = [nn.ReLU()] if hidden == "relu" else [nn.GELU(), nn.LayerNorm(width)]
        self.network = nn.Sequential(nn.Linear(features, width), *middle, nn.Linear(width, outputs))
        self.features = features

    def example_input(self) -> Tensor:
        return torch.arange(8.0 * self.features, device=self.device).view(8, -1).square().sin()

    def score(self, batch: Any) -> Scores:
        inputs, targets = batch
        return {"loss": (self(inputs) - targets).square().mean(-1)}

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        return {"inputs": batch[0], "targets": batch[1], "predictions": self(batch[0])}
