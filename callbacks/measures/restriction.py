"""The weights that some modules, or single heads, own."""

from collections.abc import Sequence
from difflib import get_close_matches

import torch
from torch import Tensor, nn

from ...optim import Gauge
from ...optim.balancing import Heads
from ..errors import MeasurementError


def owned_weights(
    model: nn.Module, names: Sequence[str] | None, gauges: Sequence[Gauge]
) -> dict[Tensor, Tensor | None]:
    """The trainable parameters under `names`, each with a mask of its entries or None for all.

    `attention:2` is the third head of the module `attention`, whose rotation gauges show its rows.
    """
    owned: dict[Tensor, Tensor | None] = {}
    for name in [""] if names is None else [names] if isinstance(names, str) else names:
        path, _, head = name.partition(":")
        parameters = [p for p in _module(model, path).parameters() if p.requires_grad]
        if not head:
            owned |= dict.fromkeys(parameters)
            continue
        for parameter, mask in _head(name, set(parameters), gauges).items():
            if (earlier := owned.get(parameter, mask)) is not None:
                owned[parameter] = earlier | mask
    if not owned:
        raise MeasurementError(f"There is no trainable parameter in {names or 'the model'}.")
    return {p: owned[p] for p in model.parameters() if p in owned}


def _module(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    modules = {name.removeprefix("network."): m for name, m in modules.items()} | modules
    if path not in modules:
        hint = "".join(f" Did you mean {close}?" for close in get_close_matches(path, modules, 1))
        raise MeasurementError(f"The model has no module {path!r}.{hint}")
    return modules[path]


def _head(name: str, parameters: set[Tensor], gauges: Sequence[Gauge]) -> dict[Tensor, Tensor]:
    path, _, head = name.partition(":")
    within = [h for h in Heads.among(gauges) if h.blocks[0].parameter in parameters]
    # Queries with keys, and values with outputs. Partial RoPE gives the first pair two gauges.
    if len({(h.blocks[0].parameter, h.blocks[0].cut) for h in within}) != 2:
        raise MeasurementError(
            f"{name} names a head, but the gauges do not show {path} as one attention layer."
        )
    if not head.isdecimal() or int(head) >= (count := within[0].action.heads):
        raise MeasurementError(
            f"{name} names no head: they go from 0 to {within[0].action.heads - 1}."
        )
    masks: dict[Tensor, Tensor] = {}
    for block in (block for heads in within for block in heads.blocks):
        mask = masks.setdefault(
            block.parameter, torch.zeros_like(block.parameter, dtype=torch.bool)
        )
        rows = block.rows(mask).reshape(count, -1).clone()
        rows[int(head)] = True
        block.write_rows_(mask, rows)
    return masks
