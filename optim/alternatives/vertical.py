"""Descent along the orbits, for a loss that is not constant on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..canonical import forward_paths
from ..clock import Clock
from ..gauges import Action
from ..gauges.member import Tensors
from ..rule import State, adam_direction
from ..stack import Stack

MOMENTS = ("vertical_exp_avg", "vertical_exp_avg_sq")


class OrbitDescent:
    """After a stack's ordinary step, moves it along each orbit by `sgd` or `adam`."""

    def __init__(self, stack: Stack, states: dict[Action, State], rule: str) -> None:
        self._stack, self._states, self._is_adam = stack, states, rule == "adam"
        weights = stack.weights({})
        for action in stack.actions if self._is_adam else ():
            for name in MOMENTS:
                states[action].setdefault(name, torch.zeros_like(action.vertical(weights, weights)))

    def generators(self, clocks: Sequence[Clock], clip: Tensor | None) -> dict[Action, Tensor]:
        """Each gauge's move, from the gradient at the weights before the step."""
        weights, grads, found = self._stack.weights({}), self._stack.grads({}), {}
        count = torch.stack([clock.step for clock in clocks]).amax()
        for action in self._stack.actions:
            settings = clocks[action.members[0].slot].settings
            direction = _vertical_gradient(action, weights, grads) * (1 if clip is None else clip)
            if self._is_adam:
                first, second = (self._states[action][name] for name in MOMENTS)
                direction = adam_direction(direction, first, second, settings, count)
            found[action] = -settings["lr"] * direction
        return found

    def follow_(self, generators: dict[Action, Tensor]) -> None:
        """Make the moves, take each frame along, and hold the modes where they arrive."""
        weights = self._stack.weights({})
        for action, generator in generators.items():
            action.flow_(weights, generator)
            if "frame" in self._states[action]:
                self._states[action]["frame"].sub_(generator)
        self._stack.write_(weights, {})
        paths = forward_paths(self._stack.actions, self._stack.copy_of_weights())
        for action in reversed(self._stack.actions):
            mode = action.mode(paths)
            if "mode" in self._states[action]:
                self._states[action]["mode"].copy_(mode)


def _vertical_gradient(action: Action, weights: Tensors, grads: Tensors) -> Tensor:
    """Zero where it is only round-off, which Adam would otherwise blow up into a random walk."""
    vertical = action.vertical(weights, grads)
    noise = torch.finfo(vertical.dtype).eps ** 0.5 * action.vertical_noise_scale(weights, grads)
    real = vertical.flatten(1).norm(dim=1) > noise
    return vertical * real.view(-1, *[1] * (vertical.ndim - 1))
