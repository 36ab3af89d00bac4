"""The local learning coefficient (Lau et al., arXiv 2308.12108), at the canonical point.

It is `n beta E[K(w)]` under `exp(-n beta K(w) - localization |w - w*|^2 / 2)`, with
`beta = 1 / log n`. K is the mean KL divergence of the model at w from the model at `w*`.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from ...optim import Gauge, balanced_weights, find_gauges
from ...optim.isolation import isolated, unwrap
from ..errors import MeasurementError, MeasurementWarning
from .descent import largest_descent
from .langevin import FRICTION, Chains, Stage
from .likelihoods import AnyLikelihood, check_likelihood
from .posterior import Posterior, Samples
from .probe import EXAMPLES
from .restriction import owned_weights

STAGES, WARM_UP = 20, 8  # the steps go in so many stages, and the first few set the step size
FEWEST_STEPS = 200
FEWEST_SAMPLES = 8

STABILITY = 1.2  # the step size times the highest frequency; BAOAB diverges at 2
HEATING = 0.08  # the share of the energy that batch noise may add; it is subtracted again
MAX_HEATING = 0.5  # a stage with more is run again
RELAXATIONS = 5  # how often a flat direction is to forget its spread in one chain
MAX_RETRIES = 12  # of stages that overheat, each with half the step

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


@dataclass(frozen=True)
class Sampling:
    """The settings of `learning_coefficient`."""

    modules: Sequence[str] | None = None
    steps: int = 1000
    chains: int | None = None
    batch_size: int | None = None
    localization: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("steps", FEWEST_STEPS), ("chains", 2), ("batch_size", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None and value < least:
                raise MeasurementError(f"{name} must be at least {least}, not {value}.")
        if self.localization is not None and not 0 < self.localization < math.inf:
            raise MeasurementError(f"localization must be positive, not {self.localization}.")


def learning_coefficient(
    model: nn.Module,
    inputs: Any,
    targets: Tensor | None = None,
    *,
    likelihood: AnyLikelihood = "categorical",
    gauges: Sequence[Gauge] | None = None,
    modules: Sequence[str] | None = None,
    steps: int = 1000,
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
        steps: Of each chain. The first two fifths set the step size.
        chains: By default from 4, for large models, to 32.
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
        return _Sampler(posterior, model, sampling, distributed).run()


class _Sampler:
    """Runs this rank's chains in stages, and sets their step size from all of them."""

    def __init__(
        self, posterior: Posterior, model: nn.Module, sampling: Sampling, distributed: bool
    ) -> None:
        size = sum(parameter.numel() for parameter in model.parameters())
        self._count = count = sampling.chains or min(32, max(4, 20_000 // size))
        rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self._mine = range(rank, count, self._ranks)
        numbers = self._mine or [0]  # a rank with no chain of its own keeps in step with the first
        posterior.check_memory(len(numbers))
        seeds = [1 + number + (sampling.seed << 16) for number in numbers]
        self._chains = Chains(posterior, posterior.centre, seeds)
        self._sampling, self._posterior, self._weakest = (
            sampling,
            posterior,
            _fresh_precision(model),
        )
        self._localization = sampling.localization or self._weakest
        self._step_size, self._retries = self._localization**-0.5, 0

    def run(self) -> Coefficient:
        for _ in range(3):  # the length of the differences follows the step size down
            self._step_size = self._stable_step(iterations=4)
        self._localize(energy=0.0)
        stages: list[Stage] = []
        while len(stages) < STAGES and (stage := self._stage()) is not None:
            stages.append(stage)
            if len(stages) < WARM_UP:
                self._adapt(stage)
        falls = torch.zeros(len(self._chains.positions), dtype=torch.float64)
        if 0 in self._mine:
            falls[0] = largest_descent(self._posterior, self._chains.positions[0])
        return _summarise(
            stages, float(self._gathered(falls)[0]), self._localization, self._step_size
        )

    def _stage(self) -> Stage | None:
        """The next one that does not overheat, if there is one."""
        steps = self._sampling.steps // STAGES
        while self._retries <= MAX_RETRIES:
            own = self._chains.run(steps, self._step_size, self._localization)
            stage = Stage(*map(self._gathered, own))
            if _heating(stage) < MAX_HEATING:  # and so is finite
                return stage
            self._chains.undo()
            self._step_size, self._retries = self._step_size / 2, self._retries + 1
        return None

    def _adapt(self, stage: Stage) -> None:
        # Heating goes as the step size squared. One stage measures it roughly, so go half way.
        cool = self._step_size * (HEATING / max(_heating(stage), HEATING / 4)) ** 0.25
        self._step_size = min(cool, self._stable_step(iterations=3))
        self._localize(float(stage.energies.mean() - stage.heating.mean()))

    def _stable_step(self, iterations: int) -> float:
        """From the largest curvature at any chain. At `w*` that is the Fisher's."""
        curvatures = self._gathered(self._chains.curvatures(iterations, self._step_size))
        largest = float(curvatures.nan_to_num(0, 0).max())
        return STABILITY / math.sqrt(largest + self._localization / FRICTION**2 / 4)

    def _localize(self, energy: float) -> None:
        """The prior is needed only for the flat directions, and must let those settle."""
        flat_share = 1 - 2 * energy / len(self._posterior.centre)
        settling = RELAXATIONS * FRICTION / (2 * self._sampling.steps * self._step_size**2)
        self._localization = self._sampling.localization or max(
            self._weakest * flat_share, settling
        )

    def _gathered(self, own: Tensor) -> Tensor:
        """Values by chain, from every rank."""
        if self._ranks == 1:
            return own
        every = own.new_zeros(self._count, *own.shape[1:])
        every[list(self._mine)] = own[: len(self._mine)]
        dist.all_reduce(every := every.to(self._posterior.centre.device))
        return every.cpu()


def _fresh_precision(model: nn.Module) -> float:
    """One over the variance of a weight under He's initialisation, in a matrix of typical side."""
    sides = [p.numel() ** 0.5 for p in model.parameters() if p.ndim > 1 and p.numel()]
    return geometric_mean(sides or [1.0]) / 2


def _heating(stage: Stage) -> float:
    """As a share of the energy. A chain that has just blown up has all of its energy from it."""
    energies = stage.energies.mean() + SLACK
    return float((stage.heating.mean() / energies).where(energies.isfinite(), math.nan))


def _summarise(
    stages: Sequence[Stage], descent: float, localization: float, step_size: float
) -> Coefficient:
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
