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


def is_causal_language_model(module: nn.Module) -> bool:
    return any(not config.is_encoder_decoder for config in _generator_configs(module))


def logits_and_labels(
    module: nn.Module, batch: Mapping[str, Any], shift: bool
) -> tuple[Tensor, Tensor]:
    """Logits [..., classes], and each label at the position that predicts it."""
    if "labels" not in batch:
        raise ModelError(f"A dict batch needs `labels`, and this one has {', '.join(batch)}.")
    keywords = dict(batch)
    if not any(config.is_encoder_decoder for config in _generator_configs(module)):
        del keywords["labels"]  # only such a decoder reads them
    output, labels = module(**keywords), batch["labels"]
    logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
    return logits, F.pad(labels[..., 1:], (0, 1), value=IGNORED) if shift else labels


def _generator_configs(module: nn.Module) -> list[Any]:
    """Those of the Hugging Face models within `module` that generate text."""
    models: list[Any] = [m for m in module.modules() if hasattr(type(m), "can_generate")]
    return [model.config for model in models if model.can_generate()]
