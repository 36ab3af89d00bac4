"""What a few seeds can say: intervals at 95% for a mean and for a share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, fmean, median, stdev

import mpmath

LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    """Some values, one a seed. `margin` is half of Student's interval; one value has none."""

    count: int
    mean: float
    margin: float | None
    median: float
    low: float
    high: float


def estimate(values: Sequence[float]) -> Estimate | None:
    if not values:
        return None
    count = len(values)
    margin = _student(count - 1) * stdev(values) / math.sqrt(count) if count > 1 else None
    return Estimate(count, fmean(values), margin, median(values), min(values), max(values))


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's interval for a success rate. Unlike the normal one, it has a width at 0 and at 1."""
    z = NormalDist().inv_cdf((1 + LEVEL) / 2)
    centre = successes + z**2 / 2
    half = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    return max(0, (centre - half) / (trials + z**2)), min(1, (centre + half) / (trials + z**2))


@cache
def _student(freedom: int) -> float:
    """The t with `P(|T| > t) = 1 - LEVEL`."""

    def excess(t: float) -> float:
        tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True)
        return tails - (1 - LEVEL)

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-12, verify=False))
