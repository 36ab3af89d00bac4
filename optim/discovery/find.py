"""The public entry points: propose from the gradient, confirm by trial, resolve overlaps."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import GaugeError, GaugeWarning
from ..gauges import ACTIONS, Gauge, Gauges
from ..isolation import standard_modes, unwrap
from ..layout import check_compatible
from .generic import GenericModel
from .gradient import best_generic_model

PATIENCE = 3  # like candidates that may fail in a row before the rest are given up


def find_gauges(
    model: nn.Module,
    example_input: Any,
    *,
    logits: bool = False,
    dtype: torch.dtype = torch.float64,
    gain_size: float | None = None,
) -> Gauges:
    """The continuous symmetries of `model`, each confirmed numerically.

    Costs one backward pass in float32 and, if every candidate holds, four forward passes in
    `dtype`. The model, its gradients and the random state are left as they were.

    Example:
        >>> print(find_gauges(model, tokens[:2], logits=True))

    Args:
        model: Any module, also inside DDP or `torch.compile`.
        example_input: One argument, a tuple of them, or a dict of keywords. A sample or two of
            several tokens is enough, but it must exercise every layer.
        logits: Your word that the output (or its entry `logits`) feeds a softmax cross-entropy
            over its last axis. Without it there is no logit shift.
        dtype: The precision of the confirmation. float32 halves its memory, and is used
            anyway for a model that cannot run in float64.
        gain_size: The size that an optimizer gives each norm's gain in its frame. By default it is
            the model's typical gain, as a power of two, so that AdamW's rate carries over.
    """
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise GaugeError("The model has no trainable parameters.")
    with standard_modes(model):
        confirmed = _search(model, example_input, logits, dtype)
        if confirmed is None:
            confirmed = _search(model, example_input, logits, torch.float32) or []

    kept: list[Gauge] = []
    moving: dict[Tensor, list[Gauge]] = defaultdict(list)
    for gauge in confirmed:
        if not any(gauge.clashes(g) for block in gauge.blocks for g in moving[block.parameter]):
            kept.append(gauge)
            for block in gauge.blocks:
                moving[block.parameter].append(gauge)
    position: dict[Tensor, int] = {p: index for index, p in enumerate(model.parameters())}
    kept.sort(key=lambda gauge: position[gauge.blocks[0].parameter])
    return Gauges(_calibrated(kept, gain_size), unwrap(model))


def verify_gauges(
    model: nn.Module,
    example_input: Any,
    gauges: Iterable[Gauge],
    *,
    logits: bool = False,
    dtype: torch.dtype = torch.float64,
    gain_size: float | None = None,
) -> Gauges:
    """Return gauges stated by hand once each has passed the trial that `find_gauges` uses.

    Raises:
        GaugeError: If one changes the model's output, or two cannot be held together.
    """
    gauges = list(gauges)
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    for gauge in gauges:
        if not all(block.parameter in trainable for block in gauge.blocks):
            raise GaugeError(f"{gauge} moves something that is not a trainable part of the model.")
    check_compatible(gauges)
    with standard_modes(model):
        generic = best_generic_model(model, example_input, logits, dtype)[0]
        if gauges and not generic.runs():
            generic = best_generic_model(model, example_input, logits, torch.float32)[0]
        if gauges and not generic.preserved_by(gauges):
            false = next(
                (gauge for gauge in gauges if not generic.preserved_by([gauge])), gauges[0]
            )
            names = ", ".join(generic.names[block.parameter] for block in false.blocks)
            raise GaugeError(f"The {false.kind} gauge on {names} changes the model's output.")
    return Gauges(_calibrated(gauges, gain_size), generic.model)


def _calibrated(gauges: list[Gauge], gain_size: float | None) -> list[Gauge]:
    calibrated: dict[Gauge, Gauge] = {}
    for kind in {type(gauge.action) for gauge in gauges}:
        own = [gauge for gauge in gauges if type(gauge.action) is kind]
        calibrated.update(zip(own, kind.calibrate(own, gain_size), strict=True))
    return [calibrated[gauge] for gauge in gauges]


def _search(model: nn.Module, inputs: Any, logits: bool, dtype: torch.dtype) -> list[Gauge] | None:
    """The confirmed candidates, or None if the model runs in float32 but not in `dtype`."""
    generic, candidates = _propose(model, inputs, logits, dtype)
    return _confirm(generic, candidates) if generic.runs() else None


def _propose(
    model: nn.Module, inputs: Any, logits: bool, dtype: torch.dtype
) -> tuple[GenericModel, list[Gauge]]:
    """Candidates in order of preference: a rotation goes before the scalings that overlap it."""
    generic, gradient = best_generic_model(model, inputs, logits, dtype)
    found = [gauge for kind in ACTIONS for gauge in kind.propose(gradient)]

    # A layer that the example never exercised could read a gauge's channels unseen.
    widths = {size for parameter in gradient.unreached for size in parameter.shape}
    safe = [g for g in found if g.action.is_last or not any(b.channels in widths for b in g.blocks)]
    if len(safe) < len(found):
        names = ", ".join(generic.names[parameter] for parameter in gradient.unreached[:3])
        warnings.warn(
            f"The example input does not exercise {len(gradient.unreached)} of the model's "
            f"matrices ({names}), so gauges that might involve them are left out. "
            "A longer or larger example may reach them.",
            GaugeWarning,
            stacklevel=4,
        )
    return generic, safe


def _confirm(generic: GenericModel, candidates: Sequence[Gauge]) -> list[Gauge]:
    """The candidates that hold, in a number of trials that does not grow with depth."""
    if not candidates or generic.preserved_by(candidates):
        return list(candidates)
    families: dict[tuple[str, ...], list[Gauge]] = defaultdict(list)
    for gauge in candidates:
        names = (re.sub(r"\d+(?=\.)", "", generic.names[b.parameter]) for b in gauge.blocks)
        families[gauge.kind, *names].append(gauge)

    true: set[Gauge] = set()
    for family in families.values():
        if len(family) > 1 and generic.preserved_by(family):
            true.update(family)
            continue
        failures = 0
        for gauge in family:
            if failures < PATIENCE and generic.preserved_by([gauge]):
                true.add(gauge)
                failures = 0
            else:
                failures += 1
    return [gauge for gauge in candidates if gauge in true]
