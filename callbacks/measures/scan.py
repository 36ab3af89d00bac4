"""The order of a singularity at one checkpoint, with no trajectory (cf. arXiv 2607.00603).

Take a unit, a head or a direction out of the weights. That is a singular point. Put it back t times
as large, and the Fisher along it grows as `t^(2(k - 1))`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...optim import Gauge, balanced_weights, find_gauges
from ...optim.directions import Direction, weakest_directions
from ...optim.discovery.trial import Weights
from ...optim.isolation import Precision, isolated, unwrap
from ..errors import MeasurementError
from .jacobian import Jacobian
from .order import Fit, fit_power_law
from .probe import Likelihood, ProbeBatch, first_samples, output_of

POINTS = 16
NEAREST, FARTHEST = 1e-3, 1e-1  # the range of t, as a share of the layer's largest direction


@dataclass(frozen=True)
class Scan:
    """The Fisher along one direction, on the way to the point at which that direction is dead.

    Attributes:
        fit: The order k, or None where the Fisher follows no power law; and the fit's r^2.
        distances: t, where 1 is the size of the largest direction of its kind in that layer.
        fisher: The Fisher information along the direction at each t.
        distance: The checkpoint's own t. It lies near this singularity only if that is small.
    """

    fit: Fit
    distances: Tensor
    fisher: Tensor
    distance: float

    @property
    def order(self) -> float | None:
        return self.fit.order


def singular_orders(
    model: nn.Module,
    inputs: Any,
    *,
    directions: Mapping[str, Mapping[str, Tensor]] | None = None,
    likelihood: Likelihood = "categorical",
    gauges: Sequence[Gauge] | None = None,
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    distributed: bool = False,
) -> dict[str, Scan]:
    """The singular order of each layer's weakest unit or direction, by the layer's name.

    Each costs 16 forward and 32 backward passes in float64. Its learning coefficient is `1 / (2k)`.

    Example:
        >>> {name: scan.order for name, scan in singular_orders(model, tokens).items()}

    Args:
        model: As for `fisher_spectrum`, as are the arguments not listed here.
        inputs: The probe batch.
        directions: Your own, in place of those. Each is the part of the weights to take out, by
            parameter name, and its own size is t = 1.
        gauges: The weakest directions are read at their balanced point. By default all are found.
    """
    model = unwrap(model)
    with isolated(model):
        weights: Weights = {p: p.detach().double() for p in model.parameters()}
        if directions is None:
            example, logits = first_samples(inputs), likelihood == "categorical"
            gauges = find_gauges(model, example, logits=logits) if gauges is None else gauges
            weights |= balanced_weights(model, example, gauges, logits=logits, dtype=torch.float64)
            candidates = weakest_directions(model, example, gauges, weights, logits)
        else:
            candidates = {name: [_stated(model, parts)] for name, parts in directions.items()}
        batch, found = ProbeBatch(model, inputs, mask, chunk_size, distributed), {}
        for name, some in candidates.items():
            for direction in some:  # a unit that never fires has no Fisher at any size
                found[name] = _scan(model, weights, direction, batch, likelihood)
                if found[name].fisher.any():
                    break
    return found


def _stated(model: nn.Module, parts: Mapping[str, Tensor]) -> Direction:
    parameters = dict(model.named_parameters())
    for name, part in parts.items():
        if name not in parameters or parameters[name].shape != part.shape:
            raise MeasurementError(f"The model has no parameter {name} of {tuple(part.shape)}.")
    own: Weights = {
        parameters[n]: part.detach().to(parameters[n].device).double() for n, part in parts.items()
    }
    return Direction(own, own, 1.0)


def _scan(
    model: nn.Module,
    weights: Mapping[Tensor, Tensor],
    direction: Direction,
    batch: ProbeBatch,
    likelihood: Likelihood,
) -> Scan:
    distances = torch.logspace(
        math.log10(NEAREST), math.log10(FARTHEST), POINTS, dtype=torch.float64
    )
    singular = {**weights, **{p: weights[p] - part for p, part in direction.removed.items()}}

    def information(distance: float) -> Iterator[Tensor]:
        t = next(iter(weights.values())).new_tensor(distance).requires_grad_()
        for chunk in batch.chunks:
            moved = {p: singular[p] + t * part for p, part in direction.tangent.items()}
            with Precision(torch.float64, fallback=torch.float32):
                output = output_of(model, singular | moved, chunk.inputs)
            jacobian = Jacobian(output, [t], chunk, likelihood)
            change = jacobian.times([torch.ones_like(t)])
            yield jacobian.curvature.root_transpose_times(change).square().sum()

    sums = torch.stack([torch.stack([*information(t)]).sum() for t in distances.tolist()])
    fisher = batch.total_(sums).cpu() / batch.targets
    return Scan(fit_power_law(distances.log(), fisher.log()), distances, fisher, direction.size)
