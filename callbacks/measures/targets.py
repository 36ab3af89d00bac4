"""Which positions of a model's output its loss counts."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...optim.isolation import call

IGNORED = -100  # the target that torch's cross-entropy skips


def labels_of(inputs: Any) -> Tensor | None:
    """The `labels` among a model's keywords, if they are classes."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    return labels if isinstance(labels, Tensor) and not labels.is_floating_point() else None


def counted_in_forward(model: nn.Module, inputs: Any, labels: Tensor) -> Tensor:
    """The mask for `labels` that the model is given, read from the cross-entropy that it computes.

    A causal language model scores position t against label t + 1, and a masked one against label t.
    """
    with torch.no_grad(), _Targets() as losses:
        call(model, {}, inputs)
    for targets, counted in losses.seen:
        if targets.numel() == labels.numel():
            return counted.reshape(labels.shape)
        if labels.ndim > 1 and torch.equal(targets.flatten(), labels[..., 1:].flatten()):
            return F.pad(counted.reshape(labels[..., 1:].shape), (0, 1))
    return counted_outside_forward(model, inputs, labels)


def counted_outside_forward(model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
    """The mask for `targets` where the loss cannot be watched."""
    return targets_by_position(model, inputs, targets) != IGNORED


def targets_by_position(model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
    """Each target at the position whose output predicts it.

    That is its own, unless they are a Hugging Face decoder's own input tokens: those are what it
    takes as `labels`, and shifts.
    """
    counted = targets != IGNORED
    if isinstance(inputs, Mapping):
        inputs = [value for name, value in inputs.items() if name != "labels"]
    are_tokens = any(
        isinstance(x, Tensor) and x.shape == targets.shape and (x == targets)[counted].all()
        for x in tree_leaves(inputs)
    )
    if are_tokens and targets.ndim > 1 and any(map(_is_causal_language_model, model.modules())):
        return F.pad(targets[..., 1:], (0, 1), value=IGNORED)
    return targets


def _is_causal_language_model(module: Any) -> bool:
    generates = hasattr(type(module), "can_generate") and module.can_generate()
    return generates and not module.config.is_encoder_decoder


class _Targets(TorchFunctionMode):
    """Records the targets of each cross-entropy, and which of them count."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            self.seen.append((args[1], args[1] != kwargs.get("ignore_index", IGNORED)))
        return func(*args, **kwargs)
