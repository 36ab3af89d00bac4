"""Langevin chains that set their own step size and localization, on any number of ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import MeasurementError
from .descent import largest_descent
from .langevin import FRICTION, Chains, Stage
from .posterior import Posterior

STAGES, WARM_UP = 20, 8  # the steps go in so many stages, and the first few set the step size
FEWEST_STEPS = 200
STABILITY = 1.2  # the step size times the highest frequency; BAOAB diverges at 2
HEATING = 0.08  # the share of the energy that batch noise may add; it is subtracted again
MAX_HEATING = 0.5  # a stage with more is run again
RELAXATIONS = 5  # how often a flat direction is to forget its spread in one chain
MAX_RETRIES = 12  # of stages that overheat, each with half the step
SMALLEST_ENERGY = 0.25  # added to the energy, so that a share of it is defined


@dataclass(frozen=True)
class Sampling:
    """The settings of `learning_coefficient`."""

    modules: Sequence[str] | None = None
    steps: int | None = None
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


class Sampler:
    """Runs this rank's chains in stages, and sets their step size from all of them."""

    def __init__(
        self, posterior: Posterior, model: nn.Module, sampling: Sampling, distributed: bool
    ) -> None:
        size = sum(parameter.numel() for parameter in model.parameters())
        # A small model can afford more. Longer chains allow a weaker localization.
        self._count = count = sampling.chains or min(8, max(4, 20_000 // size))
        self._steps = sampling.steps or min(3000, max(1000, 30_000_000 // size))
        rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self._mine = range(rank, count, self._ranks)
        numbers = self._mine or [0]  # a rank with no chain of its own keeps in step with the first
        posterior.check_memory(len(numbers))
        seeds = [1 + number + (sampling.seed << 16) for number in numbers]
        self._chains = Chains(posterior, posterior.centre, seeds)
        self._sampling, self._posterior = sampling, posterior
        self._fresh = _fresh_precision(model)
        self.localization = sampling.localization or self._fresh
        self.step_size, self._retries = self.localization**-0.5, 0

    def run(self) -> list[Stage]:
        """All of the stages, or fewer if the chains keep diverging."""
        for _ in range(3):  # the length of the differences follows the step size down
            self.step_size = self._stable_step(iterations=4)
        self._localize(energy=0.0)
        stages: list[Stage] = []
        while len(stages) < STAGES and (stage := self._stage()) is not None:
            stages.append(stage)
            if len(stages) < WARM_UP:
                self._adapt(stage)
        return stages

    def descent(self) -> float:
        """`largest_descent`, with the first chain's end as the second start."""
        falls = torch.zeros(len(self._chains.positions), dtype=torch.float64)
        if 0 in self._mine:
            falls[0] = largest_descent(self._posterior, self._chains.positions[0])
        return float(self._gathered(falls)[0])

    def _stage(self) -> Stage | None:
        """The next one that does not overheat, if there is one."""
        steps = self._steps // STAGES
        while self._retries <= MAX_RETRIES:
            own = self._chains.run(steps, self.step_size, self.localization)
            stage = Stage(*map(self._gathered, own))
            if abs(_heating(stage)) < MAX_HEATING:  # and so is finite
                return stage
            again = stage._replace(heating=self._gathered(self._chains.heating_on_one_batch(own)))
            if abs(_heating(again)) < MAX_HEATING:
                return stage
            self._chains.undo()
            self.step_size, self._retries = self.step_size / 2, self._retries + 1
        return None

    def _adapt(self, stage: Stage) -> None:
        # Heating goes as the step size squared. One stage measures it roughly, so go half way.
        cool = self.step_size * (HEATING / max(_heating(stage), HEATING / 4)) ** 0.25
        self.step_size = min(cool, self._stable_step(iterations=3))
        self._localize(float(stage.energies.mean() - stage.heating.mean()))

    def _stable_step(self, iterations: int) -> float:
        """From the largest curvature at any chain. At `w*` that is the Fisher's."""
        curvatures = self._gathered(self._chains.curvatures(iterations, self.step_size))
        largest = float(curvatures.nan_to_num(0, 0).max())
        # A flat direction settles no sooner with a step far beyond that of critical damping.
        return STABILITY / math.sqrt(largest + self.localization / (2 * FRICTION) ** 2)

    def _localize(self, energy: float) -> None:
        """The prior is needed only for the flat directions, and must let those settle."""
        flat_share = 1 - 2 * energy / len(self._posterior.centre)
        settling = RELAXATIONS * FRICTION / (2 * self._steps * self.step_size**2)
        self.localization = self._sampling.localization or max(self._fresh * flat_share, settling)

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
    energies = stage.energies.mean() + SMALLEST_ENERGY
    return float((stage.heating.mean() / energies).where(energies.isfinite(), math.nan))
