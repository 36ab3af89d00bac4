"""What a model's output says about a target: divergences between outputs, and their losses."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from ..errors import MeasurementError
from .probe import Likelihood

# Or a function from an output to its distribution, such as `lambda x: Bernoulli(logits=x)`.
AnyLikelihood = Likelihood | Callable[[Tensor], Distribution]


def check_likelihood(likelihood: AnyLikelihood) -> None:
    if not (callable(likelihood) or likelihood in ("categorical", "gaussian")):
        raise MeasurementError(
            "likelihood must be 'categorical', 'gaussian' or a function that returns a "
            f"distribution, not {likelihood!r}."
        )


def divergence(reference: Tensor, output: Tensor, likelihood: AnyLikelihood) -> Tensor:
    """`KL(reference || output)` for each target. `output` may have more leading axes."""
    if callable(likelihood):
        # torch's divergences do not broadcast, and are infinite once a probability rounds to 1.
        first, second = (likelihood(x.double()) for x in (reference.expand_as(output), output))
        return kl_divergence(first, second).to(output.dtype)
    if likelihood == "gaussian":
        return (output - reference).square().sum(-1) / 2
    floor = torch.finfo(output.dtype).min  # a masked class is -inf on both sides
    expected, found = (x.log_softmax(-1).clamp_min(floor) for x in (reference, output))
    return torch.linalg.vecdot(expected.exp(), expected - found)


def negative_log_likelihood(output: Tensor, targets: Tensor, likelihood: AnyLikelihood) -> Tensor:
    """For each target, up to a constant. Classes below 0 are read as class 0."""
    if callable(likelihood):
        return -likelihood(output).log_prob(targets)
    if likelihood == "gaussian":
        return (output - targets).square().sum(-1) / 2
    if targets.is_floating_point():
        return -(output.log_softmax(-1) * targets).sum(-1)
    classes = targets.clamp_min(0).expand(output.shape[:-1]).long()
    losses = F.cross_entropy(output.flatten(0, -2), classes.flatten(), reduction="none")
    return losses.view(classes.shape)


def shaped_for(output: Tensor, targets: Tensor, likelihood: AnyLikelihood) -> Tensor | None:
    """`targets` in the shape that this output predicts, or None if they are something else."""
    if callable(likelihood):
        distribution = likelihood(output)
        shape = distribution.batch_shape + distribution.event_shape
    elif targets.is_floating_point() or likelihood == "gaussian":
        shape = output.shape
    else:
        shape = output.shape[:-1]
    fits = [size for size in shape if size > 1] == [size for size in targets.shape if size > 1]
    return targets.reshape(shape) if fits else None
