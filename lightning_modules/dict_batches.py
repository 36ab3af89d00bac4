"""Batches as Hugging Face's collators make them: a network's keywords, and `labels`."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .errors import ModelError

IGNORED = -100  # the label of padding, or of a prompt


def accepted_keywords(network: nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
    """`keywords`, without `labels` if the network has no use for them."""
    if "labels" not in keywords:
        return keywords
    parameters = signature(network.forward).parameters.values()
    if any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in parameters):
        return keywords
    return {name: value for name, value in keywords.items() if name != "labels"}


def logits_and_labels(
    module: nn.Module, batch: Mapping[str, Any], shift: bool | None
) -> tuple[Tensor, Tensor]:
    """Logits [..., classes], and each label at the position that predicts it."""
    if "labels" not in batch:
        raise ModelError(f"A dict batch needs `labels`, and this one has {', '.join(batch)}.")
    generators: list[Any] = [m for m in module.modules() if hasattr(type(m), "can_generate")]
    configs = [model.config for model in generators if model.can_generate()]
    keywords = dict(batch)
    if not any(config.is_encoder_decoder for config in configs):  # whose decoder reads the labels
        del keywords["labels"]
        shift = bool(configs) if shift is None else shift
    output, labels = module(**keywords), batch["labels"]
    logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
    return logits, F.pad(labels[..., 1:], (0, 1), value=IGNORED) if shift else labels


def counted(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [targets, classes] and the labels that are not ignored."""
    kept = labels != IGNORED
    return logits[kept], labels[kept]
