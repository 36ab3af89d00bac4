"""One DDC step for one stack: frame, base rule, containment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .frame import Frame
from .gauges import Action, Rescale, Rotation, Scale
from .layout import Stack
from .log_norm import LogNormStep
from .memory import Memory
from .moments import Construction, Coordinates, Settings, State, adam_, buffer, coordinates_for

Rule = Callable[[Tensor, Tensor, State, Settings, int, Sequence[Coordinates]], Tensor]
ScaleStep = Literal["fold", "log_norm"]
Vertical = Literal["frozen", "sgd", "adam"]


@dataclass(frozen=True)
class Options:
    """How gauges are treated. `DDC` documents each field."""

    rotation: Construction
    scale_step: ScaleStep
    vertical: Vertical
    refresh_every: int


class Step:
    """Construction carries a stack's weights and gradients into the frame; `finish` does the rest.

    Gradients can be clipped in between. No parameter is ever left in the frame.

    Args:
        stack: What to step.
        memory: Its state.
        settings: The parameter group of each slot.
        counts: The number of this step for each slot, from 1.
        options: How gauges are treated.
    """

    def __init__(
        self,
        stack: Stack,
        memory: Memory,
        settings: list[Settings],
        counts: list[int],
        options: Options,
    ) -> None:
        self._stack, self._memory, self._settings = stack, memory, settings
        self._counts, self._count, self._options = counts, max(counts), options
        self._refresh = (self._count - 1) % options.refresh_every == 0
        self._weights, self.grads = stack.weights(), stack.grads()
        self._rotations = [action for action in stack.actions if isinstance(action, Rotation)]
        scales = [action for action in stack.actions if isinstance(action, Scale)]
        self._scales = scales if options.scale_step == "log_norm" else []  # stepped on spheres

        self.residuals: dict[Action, Tensor] = {}  # at refreshes, of the gauges held frozen
        self._vertical: dict[Action, Tensor] = {}
        for action in stack.actions:
            if options.vertical != "frozen":
                self._vertical[action] = _vertical_gradient(action, self._weights, self.grads)
            elif self._refresh:
                self.residuals[action] = action.residual(self._weights, self.grads)

        was_live = {a: memory[a]["live"] for a in stack.actions if "live" in memory[a]}
        frame = Frame(stack.actions, self._weights, was_live)
        frame.enter_(self.grads)
        self._live = frame.live
        self._modes = {action: self._record(action, mode) for action, mode in frame.modes.items()}

    def clip_(self, factor: Tensor) -> None:
        factor = factor.to(self.grads[0].device)
        self.grads = [grad * factor for grad in self.grads]  # some are the parameters' own
        for grad in self._vertical.values():
            grad.mul_(factor)

    def finish(self, rule: Rule) -> None:
        stack, weights = self._stack, self._weights
        trained = [slot[0].parameter.grad is not None for slot in stack.slots]
        for slot, settings in enumerate(self._settings):
            # In the frame a `(1 + gain)` parameter is zero, which decay leaves alone.
            if trained[slot] and settings["weight_decay"] and not stack.slots[slot][0].offset:
                weights[slot].mul_(1 - settings["lr"] * settings["weight_decay"])

        spheres = self._enter_spheres()
        heads = self._head_coordinates()
        # An update that needs no more work goes straight into the weights.
        reworked = {m.slot for a in self._rotations + self._scales for m in a.members}
        updates = [torch.zeros_like(w) if s in reworked else w for s, w in enumerate(weights)]
        for slot, (settings, count) in enumerate(zip(self._settings, self._counts, strict=True)):
            if trained[slot]:
                state = self._memory[slot]
                rule(updates[slot], self.grads[slot], state, settings, count, heads[slot])
        for sphere in reversed(spheres):
            sphere.leave_(updates)
        for action in self._rotations:
            state = self._memory[action]
            action.project_(updates, weights, state["values"], state["basis"])
        for slot in reworked:
            weights[slot].add_(updates[slot])

        Frame(stack.actions, weights, live=self._live).restore_(self._modes)
        self._follow_orbits()
        stack.write_(weights)
        self._memory.publish()

    def _record(self, action: Action, measured: Tensor) -> Tensor:
        """The mode to return to: the first one measured, so that round-off cannot build up."""
        state = self._memory[action]
        if "mode" not in state or self._options.vertical != "frozen":
            buffer(state, "mode", measured).copy_(measured)
        elif "live" in state:
            state["mode"].copy_(torch.where(state["live"], state["mode"], measured))
        if action in self._live:
            buffer(state, "live", self._live[action]).copy_(self._live[action])
        return state["mode"]

    def _enter_spheres(self) -> list[LogNormStep]:
        spheres = []
        for scale in sorted(self._scales, key=lambda action: isinstance(action, Rescale)):
            settings = self._settings[scale.members[0].slot]
            spheres.append(LogNormStep(scale, self._weights, self._live[scale]))
            spheres[-1].enter_(self.grads, self._memory[scale], settings, self._count)
        return spheres

    def _head_coordinates(self) -> list[list[Coordinates]]:
        """Each slot's view of its rotations, after refreshing their bases if that is due."""
        heads: list[list[Coordinates]] = [[] for _ in self._weights]
        for action in self._rotations:
            shared = self._memory[action]
            refresh = self._refresh or "basis" not in shared
            kind = coordinates_for(action, self._options.rotation)
            views = [
                kind(action, m, shared, self._memory[m.slot], self._settings[m.slot], refresh)
                for m in action.members
            ]
            if "basis" not in shared:
                like = self._weights[action.members[0].slot]
                shared["values"] = like.new_ones(len(like), action.heads, action.head_dim)
                shared["basis"] = torch.diag_embed(shared["values"])
            if refresh and (spectrum := action.spectrum(self._weights)):
                for view in views:
                    view.carry_(spectrum[1])
                torch._foreach_copy_([shared["values"], shared["basis"]], list(spectrum))
            for view in views:
                heads[view.member.slot].append(view)
        return heads

    def _follow_orbits(self) -> None:
        """Descend along the orbits, for a loss that is not constant on them."""
        for action, grad in self._vertical.items():
            settings = self._settings[action.members[0].slot]
            if self._options.vertical == "adam":
                state = self._memory[action]
                moments = {
                    n: buffer(state, f"vertical_{n}", grad) for n in ("exp_avg", "exp_avg_sq")
                }
                generator = adam_(torch.zeros_like(grad), grad, moments, settings, self._count)
            else:
                generator = -settings["lr"] * grad
            action.flow_(self._weights, generator)


def _vertical_gradient(action: Action, weights: list[Tensor], grads: list[Tensor]) -> Tensor:
    """Zero where it is only round-off, which Adam would otherwise blow up into a random walk."""
    vertical = action.vertical(weights, grads)
    noise = torch.finfo(vertical.dtype).eps ** 0.5 * action.cancelled(weights, grads)
    real = vertical.flatten(1).norm(dim=1) > noise
    return vertical * real.view(-1, *[1] * (vertical.ndim - 1))
