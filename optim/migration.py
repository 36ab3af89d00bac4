"""States that others wrote: `torch.optim.AdamW`'s, and this package's in format 1."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .clock import Clock
from .errors import GaugeError
from .gauges import Action, Block
from .rule import Rule, State
from .stack import Stack
from .state import Entries, OptimizerState, fresh_states, gauge_prefix, key_of, records_of

# Format 1 filed a gauge's state as `<span><kind><axis>/<entry>`, and recorded no coordinates.
_FORMAT_1 = re.compile(r"(\[.*\])?[a-z_]+\d/\w+")
_FORMAT_1_POINT = {"log_size": 0.0, "log_floor": -20.0}  # gains of 1, and no floor to speak of


def adopt_group(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A loaded group, with the settings that it lacks. Format 1 ran Newton-Schulz in float32."""
    return own | ({"ns_precision": "float32"} if "ns_steps" in saved else {}) | saved


def adopt(saved: Entries, parameter: Tensor, group: dict[str, Any], rule: Rule) -> Entries:
    """One parameter's loaded entries, or an error if they are another optimizer's."""
    coupled = group.get("weight_decay") and not group.get("decoupled_weight_decay", True)
    if group.get("amsgrad") or group.get("maximize") or coupled:
        raise GaugeError("A state with amsgrad, maximize or coupled weight decay cannot be loaded.")
    names = {key.rpartition("/")[2] for key in saved}
    if saved.keys() - {"step"} and (
        missing := [name for name in rule.moments if name not in names]
    ):
        raise GaugeError(f"The state has no {missing[0]}: it belongs to another optimizer.")
    # The next step copies every tensor. Until then, a view may still be moved by its own optimizer.
    entries = {
        key: value.clone() if isinstance(value, Tensor) and value._is_view() else value
        for key, value in saved.items()
    }
    for span, _, name in (key.rpartition("/") for key in saved):
        # Format 1 kept the momentum of a kernel, or of experts, flattened to a matrix.
        if name == "momentum" and (momentum := entries[key_of(span, name)]).ndim < parameter.ndim:
            block = Block.from_span(parameter, span)
            if momentum.numel() == block.size:
                entries[key_of(span, name)] = momentum.reshape(block.shape)
    return entries | {"step": int(saved.get("step", 0))}


def is_format_1(entries: Entries) -> bool:
    return any(_FORMAT_1.fullmatch(key) for key in entries)


def upgrade_(stack: Stack, clocks: Sequence[Clock], state: OptimizerState) -> bool:
    """Rewrite the stack's gauges of format 1, and return whether it had any.

    The run keeps that format's canonical point, in whose coordinates its moments are.
    The frame that they lack comes from a refresh, and the modes from the weights, which hold them.
    """
    old = {action: _take_old_state(stack, action, state) for action in stack.actions}
    if not any(old.values()):
        return False
    for action, own in fresh_states(stack).items():
        if not old[action]:
            continue
        own |= {name: old[action][name] for name in own if name in old[action] and name != "mode"}
        for name in own.keys() & _FORMAT_1_POINT:
            own[name].fill_(_FORMAT_1_POINT[name])
        named = [
            (action.members[0], gauge_prefix(action) + name, name) for name in own if name[0] != "_"
        ]
        named += records_of(action, clocks)
        for member, key, name in named:
            for piece, value in zip(stack.slots[member.slot], own[name], strict=True):
                state[piece.parameter][key_of(piece.span, key)] = value
    return True


def _take_old_state(stack: Stack, action: Action, state: OptimizerState) -> State:
    first = action.members[0]
    pieces = stack.slots[first.slot]
    prefix = f"{pieces[0].span}{action.kind}{first.axis}/"
    keys = [key for key in state.get(pieces[0].parameter, ()) if key.startswith(prefix)]
    return {
        key.removeprefix(prefix): torch.stack([state[p.parameter].pop(key) for p in pieces])
        for key in keys
    }
