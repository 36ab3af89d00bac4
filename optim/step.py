"""The refresh and the step of one stack. `docs/method.md` derives them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from .alternatives.vertical import OrbitDescent
from .canonical import forward_paths, to_frame_
from .clock import Clock
from .gauges import Action
from .gauges.member import Member
from .gauges.scaling import Scaling
from .rule import Pool, State, unpooled
from .sharing import Pending, arrived
from .stack import Stack
from .state import StackState


@dataclass
class Step:
    """One step's tensors, by slot and in the frame, as the gauges see and change them.

    Attributes:
        weights: They have had their decay.
        grads: Zero for a parameter that has none.
        updates: To be added to the weights. Only slots with a gauge that `needs_updates` have one.
        pools: What each slot's rule is to average its squares with.
        moments: Each slot's rule's state.
        clocks: Each slot's rule, settings and count.
        notes: What a gauge keeps from its `enter_` for its `leave_`.
    """

    weights: list[Tensor]
    grads: list[Tensor]
    updates: list[Tensor]
    pools: list[list[Pool]]
    moments: list[State]
    clocks: Sequence[Clock]
    notes: dict[Action, Tensor]

    def by_coordinate(self, action: Action) -> list[Member]:
        """The gauge's members that take a step under a rule which does not commute with it."""
        clocks = ((member, self.clocks[member.slot]) for member in action.members)
        return [m for m, c in clocks if c.runs and action.kind not in c.rule.commutes_with]


class Stepper:
    """Steps one stack. Each slot has one of the `clocks`."""

    def __init__(
        self, stack: Stack, state: StackState, clocks: list[Clock], descent: OrbitDescent | None
    ) -> None:
        self.stack, self.state, self.clocks, self._descent = stack, state, clocks, descent
        watched = {m.slot for a in stack.actions if a.needs_updates for m in a.members}
        self._watched = sorted(watched)
        self._direct: dict[Clock, list[int]] = {}  # the other slots, which the rule steps in place
        for slot, clock in enumerate(clocks):
            if clock.runs and slot not in watched:
                self._direct.setdefault(clock, []).append(slot)

    def refresh_frame_(self) -> None:
        """Find the canonical point of the present weights, and each gauge's basis there."""
        actions, states = self.stack.actions, self.state.gauges
        if not actions:
            return
        weights = self.stack.copy_of_weights()
        for action, log in to_frame_(actions, weights, states).logs.items():
            states[action]["frame"].copy_(log)
        for action in actions:
            action.refresh_(weights, states[action], self.state.moments_in_frame(action))
            action.derive_(states[action])
        self.state.convert_into_frame_()

    def blurring_members(self) -> list[Tensor]:
        """The parameters of those gauges that make every other gradient unreliable."""
        weights = self.stack.copy_of_weights()
        to_frame_(self.stack.actions, weights, self.state.gauges)
        members = (m for a in self.stack.actions if a.blurs_gradients(weights) for m in a.members)
        return [piece.parameter for m in members for piece in self.stack.slots[m.slot]]

    def refresh_rules_(self, clip: Tensor | None, *, only_early: bool) -> list[Tensor | Pending]:
        """Returns what the rules are still waiting for."""

        def grad(slot: int) -> Tensor:
            found = self.stack.grad(slot, self._frame().factors(-1, [slot]))
            return self._as_rule_sees(slot, found if clip is None else found * clip)

        pending: list[Tensor | Pending] = []
        for slot, clock in enumerate(self.clocks):
            if clock.is_early if only_early else clock.runs:
                arguments = partial(grad, slot), self.state.rules[slot], clock.settings
                pending += clock.rule.refresh_(*arguments) or ()
        return pending

    def grads_in_frame(self) -> list[Tensor]:
        return self.stack.grads(self._frame().factors(-1))

    def step_(self, clip: Tensor | None) -> None:
        """Enter the frame, run the base rule, remove the vertical motion, and leave."""
        actions, states = self.stack.actions, self.state.gauges
        along_orbits = self._descent and self._descent.generators(self.clocks, clip)
        frame = self._frame()
        weights, grads = self.stack.weights(frame.factors()), self.stack.grads(frame.factors(-1))
        if clip is not None:
            grads = [grad * clip for grad in grads]  # some are the parameters' own

        pools: list[list[Pool]] = [[] for _ in weights]
        step = Step(weights, grads, list(weights), pools, self.state.moments, self.clocks, {})
        self._run_rules_(step)
        for action in actions:
            action.project_(step, states[action])
        for slot in self._watched:
            weights[slot].add_(step.updates[slot])

        paths = forward_paths(actions, weights)
        for action in reversed(actions):
            action.hold_(paths, states[action])
        self.stack.write_(weights, paths.leaving.factors())
        if self._descent and along_orbits:
            self._descent.follow_(along_orbits)

    def _run_rules_(self, step: Step) -> None:
        actions, states, shaped = self.stack.actions, self.state.gauges, self._as_rule_sees
        for action in actions if self._watched else ():
            action.centre_(step.weights)
        for slot in self._watched:
            if (clock := self.clocks[slot]).runs:
                clock.rule.decay_(step.weights[slot], clock.settings)
        for action in actions:
            action.enter_(step, states[action])
            for m in action.members:
                if action.kind in self.clocks[m.slot].rule.commutes_with:
                    step.pools[m.slot].append(partial(action.invariant_squares, m))

        updates: dict[int, Tensor | Pending] = {}  # other ranks' parts arrive during the next work
        for slot in self._watched:
            clock, grad = self.clocks[slot], step.grads[slot]
            if clock.runs:
                arguments = self.state.rules[slot], clock.settings, clock.step
                updates[slot] = clock.rule.update(
                    shaped(slot, grad), *arguments, _joined(step.pools[slot])
                )
            else:
                step.updates[slot] = grad.new_zeros(grad.shape)
        for clock, slots in self._direct.items():
            clock.rule.step_(
                [shaped(slot, step.weights[slot]) for slot in slots],
                [shaped(slot, step.grads[slot]) for slot in slots],
                [self.state.rules[slot] for slot in slots],
                clock.settings,
                clock.step,
            )
        for slot, update in updates.items():
            step.updates[slot] = self._as_gauges_see(slot, arrived(update))

        for action in reversed(actions):
            action.leave_(step, states[action])

    def _frame(self) -> Scaling:
        frame = Scaling()
        frame.logs = {a: s["frame"] for a, s in self.state.gauges.items() if "frame" in s}
        return frame

    def _as_rule_sees(self, slot: int, stacked: Tensor) -> Tensor:
        return self.stack.slots[slot][0].by_expert(stacked)

    def _as_gauges_see(self, slot: int, update: Tensor) -> Tensor:
        piece = self.stack.slots[slot][0]
        return update.movedim(piece.experts + 1, 2).flatten(1, 2) if piece.experts else update


def _joined(pools: Sequence[Pool]) -> Callable[[Tensor], Tensor]:
    def pool(square: Tensor) -> Tensor:
        for part in pools:
            square = part(square)
        return square

    return pool if pools else unpooled
