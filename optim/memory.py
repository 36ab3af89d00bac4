"""Optimizer state for a stack: batched for computing, and filed by parameter for saving."""

from collections.abc import Hashable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .gauges import Action
from .layout import Stack
from .moments import State

Filed = MutableMapping[Tensor, dict[str, Any]]  # `Optimizer.state`


class Memory:
    """The state of each slot and each gauge of a stack, as [n, ...] tensors updated in place.

    `Optimizer.state` holds views of them, so a saved state does not depend on how it was stacked.
    A gauge's state is filed under its first member.
    """

    def __init__(self, stack: Stack, filed: Filed) -> None:
        self._stack, self._filed = stack, filed
        self._homes: dict[int | Action, tuple[int, str]] = {
            slot: (slot, f"{pieces[0].span}/") for slot, pieces in enumerate(stack.slots)
        }
        for action in stack.actions:
            slot, axis, _ = action.members[0]
            self._homes[action] = slot, f"{stack.slots[slot][0].span}{action.kind}{axis}/"
        self._states = {owner: self._gather(*home) for owner, home in self._homes.items()}
        self._published = -1
        self.publish()

    def __getitem__(self, owner: int | Action) -> State:
        return self._states[owner]

    def publish(self) -> None:
        """File whatever has been added since the last call."""
        if (count := sum(map(len, self._states.values()))) == self._published:
            return
        self._published = count
        for owner, (slot, prefix) in self._homes.items():
            for name, stacked in self._states[owner].items():
                for piece, view in zip(self._stack.slots[slot], stacked, strict=True):
                    self._filed[piece.parameter][_key(prefix, name)] = view

    def _gather(self, slot: int, prefix: str) -> State:
        filed = [self._filed.get(piece.parameter, {}) for piece in self._stack.slots[slot]]
        names = [key.rpartition("/")[2] for key in filed[0] if key != "step"]
        device = self._stack.slots[slot][0].parameter.device
        return {
            name: torch.stack([entries[key].to(device) for entries in filed])
            for name in names
            if (key := _key(prefix, name)) in filed[0]
        }


def history(filed: Filed, parameter: Tensor) -> Hashable:
    """What must be equal for the states of two parameters to be stacked."""
    entries = filed.get(parameter, {})
    return entries.get("step", 0), frozenset(entries)


def _key(prefix: str, name: str) -> str:
    return (prefix + name).removeprefix("/")
