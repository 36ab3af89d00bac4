"""An optimizer's three phases: setting up its stacks, refreshing their frames, and stepping."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from .alternatives import variant
from .alternatives.vertical import OrbitDescent
from .clock import Clock
from .errors import GaugeError, GaugeWarning
from .gauges import Action, Block, Gauge
from .layout import stacks
from .migration import is_format_1, upgrade_
from .rule import Rule
from .sharing import arrived
from .state import OptimizerState, StackState, recut_
from .step import Stepper

ParamGroup = dict[str, Any]
Construction = Literal["body_frame", "body_frame_topk", "head_scalar", "head_matrix"]
ScaleStep = Literal["fold", "log_norm"]
Vertical = Literal["frozen", "sgd", "adam"]

CHECK_EVERY = 10  # refreshes between checks that the loss has the symmetries
NEGLIGIBLE = 0.02  # a smaller share of the gradient may be mostly round-off, in bfloat16


@dataclass(frozen=True)
class Options:
    """How gauges are treated. `DDC` documents each field."""

    rotation: Construction
    scale_step: ScaleStep
    vertical: Vertical
    refresh_every: int


class Plan:
    """The stacks of the parameters that have gradients. Building it is the set-up.

    It holds no state of its own, and is rebuilt whenever its assumptions change.
    """

    def __init__(
        self,
        groups: Mapping[Tensor, ParamGroup],
        gauges: Sequence[Gauge],
        rule_for: Callable[[ParamGroup], Rule],
        state: OptimizerState,
        options: Options,
    ) -> None:
        self._options, self._clocks = options, dict[Hashable, Clock]()
        self._suspects: set[Action] = set()

        def clock_key(piece: Block) -> Hashable:
            p, count = piece.parameter, state.get(piece.parameter, {}).get("step", 0)
            return id(groups[p]), count, p.grad is None, p.device, piece.dtype, piece.offset

        def clock_of(piece: Block) -> Clock:
            if (key := clock_key(piece)) not in self._clocks:
                group = groups[piece.parameter]
                count = state.get(piece.parameter, {}).get("step", 0)
                self._clocks[key] = Clock(group, rule_for(group), piece, count)
            return self._clocks[key]

        free = [g for g in gauges if all(block.parameter.requires_grad for block in g.blocks)]
        found = stacks(
            groups,
            [
                replace(g, action=variant(g.action, options.rotation, options.scale_step))
                for g in free
            ],
            key=lambda piece: (clock_key(piece), frozenset(state.get(piece.parameter, ()))),
            listed=lambda piece: rule_for(groups[piece.parameter]).takes_lists,
        )
        clocks = {stack: [clock_of(slot[0]) for slot in stack.slots] for stack in found}
        upgraded = {stack for stack in found if upgrade_(stack, clocks[stack], state)}
        if any(is_format_1(entries) for entries in state.values()):
            raise GaugeError(
                "This state was saved by gaugelab 0.1 under other gauges. Give the optimizer the "
                "same ones for a step, and change them afterwards."
            )
        pieces: dict[Tensor, list[Block]] = {}
        for piece in (piece for stack in found for slot in stack.slots for piece in slot):
            pieces.setdefault(piece.parameter, []).append(piece)
        for parameter in pieces.keys() & state.keys():
            recut_(state[parameter], pieces[parameter], rule_for(groups[parameter]))

        self._steppers: list[Stepper] = []
        for stack in (s for s in found if s in upgraded or any(c.runs for c in clocks[s])):
            own = StackState(stack, clocks[stack], state)
            descent = None
            if options.vertical != "frozen" and stack.actions:
                descent = OrbitDescent(stack, own.gauges, options.vertical)
            stepper = Stepper(stack, own, clocks[stack], descent)
            if own.needs_refresh or stack in upgraded:
                stepper.refresh_frame_()
            own.file(state)
            if any(clock.runs for clock in clocks[stack]):
                self._steppers.append(stepper)

    def refresh(self, max_grad_norm: float | None, tolerance: float) -> bool:
        """Start the next step, and renew the frames that are due. Only this waits for the device.

        Returns whether it warned that the loss is not constant along a frozen gauge.
        """
        for clock in self._clocks.values():
            clock.tick()
        due, warned = [], False
        for stepper in self._steppers if self._any_due() else ():
            count = max(clock.count for clock in stepper.clocks if clock.runs)
            number, phase = divmod(count - 1, self._options.refresh_every)
            if phase == 0:
                due.append(stepper)
                if count > 1:  # else the set-up has just done it
                    stepper.refresh_frame_()
                if self._options.vertical == "frozen" and not warned:
                    warned = self._check_symmetry(stepper, number, count, tolerance)
        if due and all(clock.count <= 1 for clock in self._clocks.values()):
            self._drop_blurred_gradients()
        if due or any(clock.is_early for clock in self._clocks.values()):
            clip = self._clip(max_grad_norm)
            pending = [s.refresh_rules_(clip, only_early=s not in due) for s in self._steppers]
            for result in chain.from_iterable(pending):
                arrived(result)
        return warned

    def step(self, max_grad_norm: float | None) -> None:
        clip = self._clip(max_grad_norm)
        for stepper in self._steppers:
            stepper.step_(clip if clip is None else clip.to(stepper.clocks[0].step.device))

    def _drop_blurred_gradients(self) -> None:
        """From a tiny head, the first step trains the head alone, as it does from a zero one."""
        last = (s for s in self._steppers if any(action.is_last for action in s.stack.actions))
        if kept := {parameter for stepper in last for parameter in stepper.blurring_members()}:
            pieces = (p for stepper in self._steppers for slot in stepper.stack.slots for p in slot)
            for parameter in {piece.parameter for piece in pieces} - kept:
                if parameter.grad is not None:
                    parameter.grad.zero_()

    def _any_due(self) -> bool:
        return any((c.count - 1) % self._options.refresh_every == 0 for c in self._clocks.values())

    def _clip(self, max_grad_norm: float | None) -> Tensor | None:
        """What to multiply the gradients by."""
        if max_grad_norm is None or not self._steppers:
            return None
        return (max_grad_norm / (self._gradient_norm() + 1e-6)).clamp_max(1)

    def _share_of_gradient(self, stepper: Stepper, action: Action) -> Tensor:
        return action.squared_length(stepper.grads_in_frame()).sqrt() / self._gradient_norm()

    def _gradient_norm(self) -> Tensor:
        """In the frame, and a stack at a time."""
        norms = [torch.nn.utils.get_total_norm(s.grads_in_frame()) for s in self._steppers]
        return torch.nn.utils.get_total_norm(norms)

    def _check_symmetry(self, stepper: Stepper, number: int, count: int, tolerance: float) -> bool:
        """Warn at the second reading in a row that is above the tolerance."""
        stack = stepper.stack
        routine = number < 2 or number % CHECK_EVERY == 0
        actions = [action for action in stack.actions if routine or action in self._suspects]
        if not actions or tolerance == torch.inf:
            return False
        weights, grads = stack.weights({}), stack.grads({})
        for action in actions:
            residual = float(action.residual(weights, grads).max())
            if not (residual > tolerance and self._share_of_gradient(stepper, action) > NEGLIGIBLE):
                self._suspects.discard(action)
            elif action not in self._suspects:
                self._suspects.add(action)
            else:
                warnings.warn(
                    f"At step {count} the loss is not constant along a {action.kind} gauge "
                    f"(residual {residual:.2g}), which vertical='frozen' holds still. If the loss "
                    "has a penalty such as L1 or a z-loss, use vertical='adam' or leave that gauge "
                    "out.",
                    GaugeWarning,
                    stacklevel=2,
                )
                return True
        return False
