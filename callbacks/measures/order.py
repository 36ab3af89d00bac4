"""The order of a singularity, read from how fast things vanish on the way to it.

At distance t from a singular point of order k, the Fisher falls as `t^(2(k - 1))`. That direction's
learning coefficient is then `1 / (2k)`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .layers import LayerSpectra, live

OBSERVABLES = (
    "fisher_min",
    "fisher_det",
    "activation_min",
)  # each is quadratic in t, as the Fisher is
MIN_POINTS = 5
MIN_RANGE = 2.0  # t must fall by this factor within the fit
MIN_R2 = 0.95
MIN_SLOPE = 0.2


@dataclass(frozen=True)
class Fit:
    """A power law through one cell. `order` is None where it is not readable."""

    order: float | None
    r2: float


def fit_order(log_distances: Tensor, log_values: Tensor) -> Fit:
    """Fit the approach: after t's peak, the lower two thirds of its fall on a log scale."""
    x, y = (
        values[int(log_distances.argmax()) :].double() for values in (log_distances, log_values)
    )
    near = (x <= x[0] - (x[0] - x.min()) / 3) & y.isfinite()
    x, y = x[near], y[near]
    if len(x) < MIN_POINTS or x[0] - x[-1] < math.log(MIN_RANGE):
        return Fit(None, math.nan)
    (xx, xy), (_, yy) = torch.stack([x, y]).cov().tolist()
    slope, r2 = xy / xx, xy**2 / (xx * yy) if yy else 0.0
    return Fit(1 + slope / 2 if r2 > MIN_R2 and slope > MIN_SLOPE else None, r2)


class LayerHistory:
    """Layers' spectra over a run, reduced to what the orders need.

    Each spectrum keeps the largest rank that it has ever had, so a dying direction is followed
    down, and is not mistaken for one more structural zero.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._ranks: dict[str, list[int]] = dict(state["ranks"]) if state else {}
        self._logs: dict[str, list[list[float]]] = dict(state["logs"]) if state else {}

    def add(self, name: str, spectra: LayerSpectra) -> dict[str, float]:
        """Record a measurement of one layer, and return its scalars."""
        whole = (spectra.weights, spectra.fisher, spectra.activations)
        ranks = self._ranks.get(name, [1, 1, 1])
        self._ranks[name] = ranks = [max(r, live(s)) for r, s in zip(ranks, whole, strict=True)]
        weights, fisher, activations = (s[:rank] for s, rank in zip(whole, ranks, strict=True))
        logs = (weights[-1].log() / 2, fisher[-1].log(), fisher.log().sum(), activations[-1].log())
        self._logs.setdefault(name, []).append([float(log) for log in logs])
        return {
            "fisher_min": float(fisher[-1]),
            "fisher_logdet": float(logs[2]),
            "activation_min": float(activations[-1].sqrt()),
            "stable_rank": float(activations.sum() / activations[0]),
            "distance": float(weights[-1].sqrt()),
        }

    def fits(self) -> dict[str, dict[str, Fit]]:
        """By layer and observable."""
        found = {}
        for name, rows in self._logs.items():
            logs = torch.tensor(rows, dtype=torch.float64)
            logs = logs[logs[:, 0].isfinite()] if logs[:, 0].isfinite().any() else logs[:1]
            found[name] = {
                o: fit_order(logs[:, 0], logs[:, i]) for i, o in enumerate(OBSERVABLES, 1)
            }
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": self._ranks, "logs": self._logs}
