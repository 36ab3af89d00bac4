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
from .probe import Likelihood

# Each is quadratic in t, as the Fisher is.
OBSERVABLES = ("fisher_min", "fisher_det", "activation_min")
MIN_POINTS = 5
MIN_RANGE = 2.0  # t must fall by this factor within the fit
MIN_R2 = 0.95
MIN_SLOPE = 0.2
MAX_BEND = 0.25  # how far the slopes of a fit's two halves may differ, as a share of the whole's
MAX_STRAY = 0.05  # the share of a slope that may come from other directions than the dying one
RESOLUTION = 1e-14  # an eigenvalue below this share of the largest is round-off


@dataclass(frozen=True)
class Fit:
    """A power law through one cell. `order` is None where it is not readable."""

    order: float | None
    r2: float


def fit_order(log_distances: Tensor, log_values: Tensor, log_rest: Tensor | None = None) -> Fit:
    """Fit the approach: after t's peak, the lower two thirds of its fall on a log scale.

    `log_rest` is the part of `log_values` that does not come from one dying direction. If that
    moves too, the slope is not an order.
    """
    peak = int(log_distances.argmax())
    x, y = log_distances[peak:].double(), log_values[peak:].double()
    near = (x <= x[0] - (x[0] - x.min()) / 3) & y.isfinite()
    x, y = x[near], y[near]
    if len(x) < MIN_POINTS or x[0] - x[-1] < math.log(MIN_RANGE):
        return Fit(None, math.nan)
    return fit_power_law(x, y, None if log_rest is None else log_rest[peak:][near].double())


def fit_power_law(x: Tensor, y: Tensor, rest: Tensor | None = None) -> Fit:
    """The order that the logarithms of distances and of values show, if they lie on a line."""
    slope, r2 = _line(x, y)
    # An exponential, or a law that ends in a plateau, can have a high r^2 too.
    ordered = x.argsort()
    halves = (ordered[: len(x) // 2 + 1], ordered[len(x) // 2 :])
    lower, upper = (_line(x[half], y[half])[0] for half in halves)
    stray = 0.0 if rest is None else _line(x, rest)[0]
    is_power_law = r2 > MIN_R2 and slope > MIN_SLOPE and abs(lower - upper) <= MAX_BEND * slope
    return Fit(1 + slope / 2 if is_power_law and abs(stray) <= MAX_STRAY * slope else None, r2)


def _line(x: Tensor, y: Tensor) -> tuple[float, float]:
    """The slope and r^2 of the least-squares line through the finite points; 0 if there is none."""
    x, y = x[y.isfinite()], y[y.isfinite()]
    if len(x) < 2:
        return 0.0, 0.0
    (xx, xy), (_, yy) = torch.stack([x, y]).cov().tolist()
    return (xy / xx, xy**2 / (xx * yy)) if xx and yy else (0.0, 0.0)


def _log_smallest(spectrum: Tensor) -> float:
    return float(spectrum[-1].log()) if spectrum[-1] > RESOLUTION * spectrum[0] else math.nan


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
        distance, smallest, activation = map(_log_smallest, (weights, fisher, activations))
        logdet, largest = float(fisher.log().sum()), float(fisher[0].log())
        row = [distance / 2, smallest, logdet, activation, largest]
        self._logs.setdefault(name, []).append(row)
        return {
            "fisher_min": float(fisher[-1]),
            "fisher_logdet": logdet,
            "activation_min": float(activations[-1].sqrt()),
            "stable_rank": float(activations.sum() / activations[0]),
            "distance": float(weights[-1].sqrt()),
        }

    def fits(self, likelihood: Likelihood = "categorical") -> dict[str, dict[str, Fit]]:
        """By layer and observable."""
        found = {}
        for name, rows in self._logs.items():
            # Rows from older checkpoints lack the last column.
            logs = torch.tensor([[*row, math.nan][:5] for row in rows], dtype=torch.float64)
            logs = logs[logs[:, 0].isfinite()] if logs[:, 0].isfinite().any() else logs[:1]
            distance, smallest, logdet, activation, largest = logs.T
            # A softmax that grows sure of itself lowers the whole spectrum, near no singularity.
            fisher_min = fit_order(
                distance, smallest, largest if likelihood == "categorical" else None
            )
            # The determinant's slope is a sum over directions: an order only if just one dies.
            fisher_det = fit_order(
                distance, logdet.where(smallest.isfinite(), math.nan), logdet - smallest
            )
            if fisher_min.order is None:
                fisher_det = Fit(None, fisher_det.r2)
            fits = (fisher_min, fisher_det, fit_order(distance, activation))
            found[name] = dict(zip(OBSERVABLES, fits, strict=True))
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": self._ranks, "logs": self._logs}
