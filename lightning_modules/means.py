"""Means of per-sample scores, over batches and over ranks."""

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric

Scores = dict[str, Tensor]  # by name, one value for each sample that counts towards it


class Means:
    """Float64 running means by name. Every sample has the same weight, whatever its batch."""

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}

    def add(self, scores: Scores) -> None:
        for name, values in scores.items():
            if name not in self._metrics:
                mean = MeanMetric(nan_strategy="disable").set_dtype(torch.float64)
                self._metrics[name] = mean.to(values.device)
            self._metrics[name].update(values.detach().double())

    def take(self) -> dict[str, float]:
        """The means of what has been added on all ranks, which is then forgotten."""
        metrics, self._metrics = self._metrics, {}
        return {name: float(mean.compute()) for name, mean in metrics.items()}
