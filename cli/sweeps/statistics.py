"""What a few seeds can say: intervals at 95% for a mean and for a share."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from scipy import stats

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
    count, margin = len(values), None
    if count > 1:
        margin = float(stats.t.ppf((1 + LEVEL) / 2, count - 1)) * stdev(values) / count**0.5
    return Estimate(count, fmean(values), margin, median(values), min(values), max(values))


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's interval for a success rate. Unlike the normal one, it has a width at 0 and at 1."""
    return tuple(stats.binomtest(successes, trials).proportion_ci(LEVEL, method="wilson"))
