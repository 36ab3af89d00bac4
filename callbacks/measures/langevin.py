"""Underdamped Langevin chains for `exp(-U(x) - localization |x|^2 / 2)`, started at x = 0.

The integrator is BAOAB (Leimkuhler and Matthews), which samples a quadratic U exactly at any stable
step. Each chain has its own random numbers, so ranks can share the chains out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

FRICTION = 0.05  # the share of its momentum that a chain loses in a step
RENEWED = FRICTION * (2 - FRICTION)  # and the share of its kinetic energy


class Potential(Protocol):
    """U, on one batch of data at a time."""

    def next_batch(self) -> None: ...

    def evaluate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """U and its gradient, at [chains, size] positions."""
        ...


class Stage(NamedTuple):
    """What some steps recorded.

    Attributes:
        energies: U, [chains, steps].
        heating: How far batch noise and the integrator's error raised U's mean. They do work on
            the chain, which its energy balance shows exactly, and friction takes that out again.
        spreads: Each chain's squared distance from the start, after the last step.
    """

    energies: Tensor
    heating: Tensor
    spreads: Tensor


class Chains:
    """Some chains, stepped as one batch.

    Args:
        potential: U.
        like: Has the size, the precision and the device of a position.
        seeds: One for each chain.
    """

    def __init__(self, potential: Potential, like: Tensor, seeds: Sequence[int]) -> None:
        self._potential = potential
        self._rngs = [torch.Generator(like.device).manual_seed(seed) for seed in seeds]
        self.positions = like.new_zeros(len(seeds), len(like))
        self._momenta = self._normal_(torch.empty_like(self.positions))
        self._stiffest = self._normal_(torch.empty_like(self.positions))
        self._before = self.positions, self._momenta

    def run(self, steps: int, step_size: float, localization: float) -> Stage:
        self._before = self.positions.clone(), self._momenta.clone()
        x, p, noise = self.positions, self._momenta, torch.empty_like(self.positions)
        records, work = [], x.new_zeros(len(x), dtype=torch.float64)
        for _ in range(steps):
            self._potential.next_batch()
            energies, gradient = self._potential.evaluate(x)
            records.append(energies)
            force = torch.add(gradient, x, alpha=localization, out=noise)
            p.sub_(force, alpha=step_size / 2)
            work -= step_size * torch.linalg.vecdot(gradient, p)
            x.add_(p.sub_(force, alpha=step_size / 2), alpha=step_size / 2)
            p.mul_(1 - FRICTION).add_(self._normal_(noise), alpha=math.sqrt(RENEWED))
            x.add_(p, alpha=step_size / 2)
        energies = torch.stack(records, 1).double()
        work += energies[:, -1] - energies[:, 0]  # an exact gradient's work would cancel this
        spreads = x.square().sum(1).double()
        return Stage(energies.cpu(), work.cpu() / (steps * RENEWED), spreads.cpu())

    def heating_on_one_batch(self, stage: Stage) -> Tensor:
        """The latest stage's heating, with U at both of its ends taken on one batch.

        On two batches, U differs by chance however small the step. That cancels over many stages.
        """
        start, end = (self._potential.evaluate(x)[0] for x in (self._before[0], self.positions))
        chance = stage.energies[:, -1] - stage.energies[:, 0] - (end - start).cpu()
        return stage.heating - chance / (stage.energies.shape[1] * RENEWED)

    def undo(self) -> None:
        """Go back to before the latest `run`. The random numbers go on."""
        self.positions, self._momenta = self._before

    def curvatures(self, iterations: int, length: float) -> Tensor:
        """The largest eigenvalue of U's Hessian at each chain, by differences over `length`.

        The power iteration goes on from where the latest call left it.
        """
        self._potential.next_batch()
        here = self._potential.evaluate(self.positions)[1]
        values = torch.zeros(len(here))
        for _ in range(iterations):
            unit = self._stiffest / self._stiffest.norm(dim=1, keepdim=True)
            change = self._potential.evaluate(self.positions + length * unit)[1].sub_(here)
            values = torch.linalg.vecdot(unit, change).abs() / length
            is_usable = change.norm(dim=1, keepdim=True).nan_to_num(0, 0) > 0
            self._stiffest = change.where(is_usable, unit)
        return values.double().cpu()

    def _normal_(self, rows: Tensor) -> Tensor:
        for row, rng in zip(rows, self._rngs, strict=True):
            row.normal_(generator=rng)
        return rows
