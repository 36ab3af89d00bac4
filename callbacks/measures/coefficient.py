"""The local learning coefficient (Lau et al., arXiv 2308.12108), at the canonical point.

It is `n beta E[K(w)]` under `exp(-n beta K(w) - localization |w - w*|^2 / 2)`, with
`beta = 1 / log n`. K is the mean KL divergence of the model at w from the model at `w*`.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from ...optim import Gauge, balanced_weights, find_gauges
from ...optim.isolation import isolated, unwrap
from ..errors import MeasurementError, MeasurementWarning
from .likelihoods import AnyLikelihood, check_likelihood
from .posterior import Posterior, Samples
from .probe import EXAMPLES
from .restriction import owned_weights
from .sampler import STAGES, WARM_UP, Sampler, Sampling

FEWEST_SAMPLES = 8
MAX_DRIFT = 0.1  # between the halves of the sample, or in its error, as a share of the mean
MAX_GROWTH = 0.15  # of the squared distance between those halves; by default it is about 0.05
MAX_DESCENT = 0.5  # as a share of the mean. At the true weights, chance gives about 1 / log n.
SLACK = 0.25  # a difference in the coefficient that is never worth a complaint


@dataclass(frozen=True)
class Coefficient:
    """An estimate of the local learning coefficient.

    Attributes:
        reading: What the chains read, whether or not it can be trusted.
        error: Its standard error, from the spread of the chains.
        problem: Why it cannot be trusted, or None.
        descent: How far `n beta` times the loss on the targets was seen to fall below its value.
        localization: The prior's precision. Estimates are comparable at equal values of it.
        step_size: The chains' last.
        trace: `n beta K` at each step of each chain, [chains, steps], with the warm-up.
    """

    reading: float
    error: float
    problem: str | None
    descent: float
    localization: float
    step_size: float
    trace: Tensor

    @property
    def mean(self) -> float:
        """The coefficient, or NaN if there is a `problem`."""
        return math.nan if self.problem else self.reading

    def __repr__(self) -> str:
        figure = f"{self.reading:.4g} ± {self.error:.2g}"
        return f"<no learning coefficient: {self.problem}>" if self.problem else f"<{figure}>"


def learning_coefficient(
    model: nn.Module,
    inputs: Any,
    targets: Tensor | None = None,
    *,
    likelihood: AnyLikelihood = "categorical",
    gauges: Sequence[Gauge] | None = None,
    modules: Sequence[str] | None = None,
    steps: int | None = None,
    chains: int | None = None,
    batch_size: int | None = None,
    localization: float | None = None,
    seed: int = 0,
    distributed: bool = False,
) -> Coefficient:
    """The local learning coefficient of `model`, in eval mode, with its standard error.

    It costs a little over `steps * chains` gradients. The model, its gradients and the random state
    are left as they were. If the chains do not settle, or the weights are no minimum of the loss,
    it warns, and `.mean` is NaN.

    Example:
        >>> estimate = learning_coefficient(model, inputs, targets, likelihood="gaussian")
        >>> estimate.mean, estimate.error

    Args:
        model: Returns logits or a mean over its last axis, or an object with `.logits`.
        inputs: The whole training set, whose length is n: a tensor, a tuple or a dict of them.
        targets: They show whether the weights are a minimum. Classes of -100 are ignored.
        likelihood: `categorical`, `gaussian` with unit variance, or a function from the output to
            a `torch.distributions.Distribution`.
        gauges: Sample at the balanced point of their orbit. By default all are found.
        modules: Sample only these modules' weights. `blocks.0.attention:2` is one head.
        steps: Of each chain; by default from 1,000, for large models, to 3,000.
        chains: By default from 4, for large models, to 8.
        batch_size: Samples in a step; by default enough for 512 targets.
        localization: The precision of the prior around the weights. By default a weight may move
            about as far as a fresh one lies from zero, or less if the chains could not settle.
        seed: Of the batches and the chains.
        distributed: Share the chains out. Every rank must call with the same data.
    """
    sampling = Sampling(modules, steps, chains, batch_size, localization, seed)
    found = estimate(model, Samples.of(inputs, targets), likelihood, gauges, sampling, distributed)
    if found.problem:
        message = f"There is no learning coefficient to trust: {found.problem}."
        warnings.warn(message, MeasurementWarning, stacklevel=2)
    return found


def estimate(
    model: nn.Module,
    samples: Samples,
    likelihood: AnyLikelihood,
    gauges: Sequence[Gauge] | None,
    sampling: Sampling,
    distributed: bool,
) -> Coefficient:
    """`learning_coefficient` for data that is read by number, and without the warning."""
    check_likelihood(likelihood)
    if samples.size < FEWEST_SAMPLES:
        raise MeasurementError(f"{samples.size} samples are too few for a learning coefficient.")
    model, logits = unwrap(model), likelihood == "categorical"
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise MeasurementError("The model's weights are not finite.")
    with isolated(model):
        device = next(model.parameters()).device
        example = move_data_to_device(samples.read(torch.arange(EXAMPLES))[0], device)
        gauges = find_gauges(model, example, logits=logits) if gauges is None else gauges
        free = owned_weights(model, sampling.modules, gauges)
        weights = balanced_weights(model, example, gauges, logits=logits)
        posterior = Posterior(
            model, weights, free, samples, likelihood, sampling.batch_size, sampling.seed
        )
        return _summarise(Sampler(posterior, model, sampling, distributed))


def _summarise(sampler: Sampler) -> Coefficient:
    stages, descent = sampler.run(), sampler.descent()
    localization, step_size = sampler.localization, sampler.step_size
    trace = torch.cat([stage.energies for stage in stages] or [torch.empty(0, 0)], 1)
    if len(stages) < STAGES:
        problem = "the chains diverged at every step size that was tried"
        return Coefficient(math.nan, math.nan, problem, descent, localization, step_size, trace)
    kept = stages[WARM_UP:]
    readings = torch.stack([stage.energies.mean(1) - stage.heating for stage in kept], 1)
    reading, error = _mean_and_error(readings.mean(1))
    drift, drift_error = _change(readings)
    spreads = torch.stack([stage.spreads for stage in kept], 1)
    growth, growth_error = _change(spreads / spreads.mean())

    problem, allowed = None, MAX_DRIFT * abs(reading) + SLACK
    if descent > MAX_DESCENT * reading + 1:
        problem = (
            f"the weights are no minimum, as n beta times the loss can fall by {descent:.3g} "
            f"and the chains read {reading:.3g}"
        )
    elif abs(drift) - 2 * drift_error > allowed or error > allowed:
        problem = (
            f"the chains have not settled, as they read {reading:.3g} ± {error:.2g} and moved by "
            f"{drift:+.2g} meanwhile; give them more steps"
        )
    elif growth - 2 * growth_error > MAX_GROWTH:
        problem = (
            f"the chains have not settled, as their squared distance still grew by {growth:.0%}; "
            "give them more steps or a larger localization"
        )
    return Coefficient(reading, error, problem, descent, localization, step_size, trace)


def _change(by_stage: Tensor) -> tuple[float, float]:
    """From the first half of [chains, stages] to the second, and its standard error."""
    early, late = by_stage.chunk(2, 1)
    return _mean_and_error(late.mean(1) - early.mean(1))


def _mean_and_error(by_chain: Tensor) -> tuple[float, float]:
    return float(by_chain.mean()), float(by_chain.std()) / len(by_chain) ** 0.5
