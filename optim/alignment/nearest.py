"""`align`: find a model's symmetries, and choose the element of each in turn."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..balancing import Heads, invertible_heads
from ..discovery import find_gauges
from ..discovery.generic import agree
from ..discovery.trial import Trial, Weights
from ..errors import GaugeError
from ..isolation import Precision, isolated, standard_modes, unwrap
from .frame import Frame
from .matching import match_, refine_
from .streams import stream_rotation
from .symmetries import HeadRotation, StreamRotation, Symmetry
from .units import find_permutations

Model = TypeVar("Model", bound=nn.Module)

AGREEMENT = 1e-6  # of the aligned outputs with the model's, both in float64


def align(
    model: Model,
    reference: nn.Module,
    example_input: Any,
    *,
    logits: bool = False,
    batch: Any = None,
) -> Model:
    """A copy of `model` that computes the same function, and lies nearest to `reference`.

    It uses the gauges, invertible maps within heads, the order of units and of heads, and the
    rotation of a residual stream, wherever a trial confirms them. Any of those is undone exactly.
    Between two different functions the search is local. It matches their weights, and among the
    near matches it prefers the one whose midpoint with `reference` behaves most like both.

    Example:
        >>> aligned = align(model, reference, tokens[:2], logits=True, batch=tokens[:64])

    Args:
        model: Any module. It is not changed.
        reference: A module whose parameters have the same names and shapes.
        example_input: As for `find_gauges`.
        logits: As for `find_gauges`. The copy's logits may then differ by a shift.
        batch: Inputs on which to try the midpoint; by default the example. A few thousand targets'
            worth of training data gives the lowest barrier.
    """
    aligned: Any = copy.deepcopy(unwrap(model))
    _check_alike(aligned, unwrap(reference))
    frozen = [p for p in aligned.parameters() if p.is_floating_point() and not p.requires_grad]
    with standard_modes(aligned):
        for parameter in frozen:
            parameter.requires_grad_(True)
        gauges = find_gauges(aligned, example_input, logits=logits)
        trial = Trial(aligned, example_input, logits)
        weights, target = (_weights_of(m, trial) for m in (aligned, unwrap(reference)))
        symmetries: list[Symmetry] = [
            stream_rotation(trial, units, gauges, weights, target) or units
            for units in find_permutations(trial, gauges)
        ]
        symmetries += [HeadRotation(heads.blocks, heads) for heads in Heads.among(gauges)]
        folded = [n for s in symmetries if isinstance(s, StreamRotation) for n in s.norms]
        frame = Frame(gauges, folded, invertible_heads(trial, gauges))
        with torch.no_grad():
            frame.enter_(weights)
            frame.enter_(target)
            match_(symmetries, weights, target)
            refine_(symmetries, weights, target, _output_on(trial, batch), logits)
            frame.leave_(weights, target)
            _check_function(trial, weights)
            for tensor, value in weights.items():
                tensor.copy_(value)
        for parameter in frozen:
            parameter.requires_grad_(False)
    return aligned


def _output_on(trial: Trial, batch: Any) -> Callable[[Weights], Tensor]:
    """The main output, as log-probabilities if it is logits."""
    generic = trial.generic

    def output(weights: Weights) -> Tensor:
        with isolated(generic.model), Precision(generic.dtype):
            found = generic.outputs(_in_trial_precision(trial, weights), batch)[0]
        return found.cpu().double()

    return output


def _in_trial_precision(trial: Trial, weights: Weights) -> Weights:
    return {
        tensor: value.to(tensor.device, trial.generic.dtype) for tensor, value in weights.items()
    }


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _weights_of(model: nn.Module, trial: Trial) -> Weights:
    """`model`'s values in float64 on the CPU, filed under the tensors of the trial's model."""
    values = _tensors(model)
    return {
        tensor: values[name].detach().cpu().to(torch.float64, copy=True)
        for name, tensor in _tensors(trial.generic.model).items()
        if tensor in trial.weights
    }


def _check_alike(model: nn.Module, reference: nn.Module) -> None:
    ours, theirs = (dict(m.named_parameters()) for m in (model, reference))
    for name in ours | theirs:
        shapes = [tuple(m[name].shape) if name in m else "missing" for m in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise GaugeError(
                f"Only models of one architecture can be aligned, but {name} is {shapes[0]} in the "
                f"model and {shapes[1]} in the reference."
            )
        if not (ours[name].isfinite().all() and theirs[name].isfinite().all()):
            raise GaugeError(f"{name} is not finite, so the models cannot be aligned.")


def _check_function(trial: Trial, weights: Weights) -> None:
    """Each symmetry held at random weights. This is the same test at the real ones."""
    found, expected = (
        trial.generic.run(_in_trial_precision(trial, values))
        for values in (weights, {t: t for t in weights})
    )
    if not agree(found, expected, max(AGREEMENT, 10 * trial.tolerance)):
        raise GaugeError("Aligning would change this model's output, so it cannot be aligned.")
