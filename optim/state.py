"""The optimizer's state: filed by parameter, stacked for computing, and converted between frames.

`Optimizer.state` is the one copy. A stack computes with [n, ...] tensors, of which its entries are
views. An entry's key is `span/name`, or just `name` for a parameter that no gauge cuts:

| name | holds |
| --- | --- |
| `exp_avg`, ... | The base rule's own state. |
| `@scale<axis>^<power>`, `@basis<axis>` | A change of coordinates that the moments have had. |
| `<kind>.<axis>.<entry>` | A gauge's state, under its first member. |

So a parameter's entries say by themselves how to take its moments back to its own coordinates.
"""

import re
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .canonical import forward_paths
from .clock import Clock
from .errors import GaugeError
from .gauges import Action, Block
from .gauges.member import Member
from .rule import Rule, State
from .stack import Stack

Entries = dict[str, Any]  # one parameter's
OptimizerState = MutableMapping[Tensor, Entries]
_COORDINATES = re.compile(r"@(scale|basis)(\d)(?:\^(-?\d+))?")


class StackState:
    """Takes over a stack's entries, converting any moments that are in other coordinates.

    Attributes:
        moments: Each slot's rule's state, with its moments shaped like the slot.
        rules: Views of the same, as the rule sees them.
        gauges: Each gauge's state.
    """

    def __init__(self, stack: Stack, clocks: Sequence[Clock], state: OptimizerState) -> None:
        self._stack, self._clocks = stack, clocks
        saved = [_stacked(slot, state) for slot in stack.slots]
        self.gauges: dict[Action, State] = {}
        self._started = self._take_gauges(saved)

        self.moments, self.rules = [], []
        for slot, (pieces, clock) in enumerate(zip(stack.slots, clocks, strict=True)):
            self.moments.append(self._take_moments(slot, saved[slot]))
            by_expert = {
                name: pieces[0].by_expert(self.moments[-1][name]) for name in clock.rule.moments
            }
            self.rules.append(self.moments[-1] | by_expert)
        for action in stack.actions:
            action.derive_(self.gauges[action])

    @property
    def needs_refresh(self) -> bool:
        """Whether some gauge has no frame yet."""
        return bool(self._started)

    def file(self, state: OptimizerState) -> None:
        """Replace the pieces' entries by views of the stacked tensors."""
        named = [dict(moments) for moments in self.moments]
        for action, own in self.gauges.items():
            first = action.members[0]
            for name in (name for name in own if not name.startswith("_")):
                named[first.slot][gauge_prefix(action) + name] = own[name]
            for member, key, name in self._coordinates(action):
                named[member.slot][key] = own[name]
        for pieces, tensors in zip(self._stack.slots, named, strict=True):
            for index, piece in enumerate(pieces):
                entries = state[piece.parameter]
                for name in _of_span(entries, piece.span):
                    del entries[key_of(piece.span, name)]
                entries.setdefault("step", 0)
                entries.update({key_of(piece.span, n): t[index] for n, t in tensors.items()})

    def moments_in_frame(self, action: Action) -> list[tuple[Member, Tensor, int]]:
        """The moments that are in a gauge's present coordinates, each with its power."""
        if action in self._started:
            return []
        return [
            (member, self.moments[member.slot][name], power)
            for member, _, _ in self._coordinates(action)
            for name, power in self._clocks[member.slot].rule.moments.items()
        ]

    def convert_into_frame_(self) -> None:
        """Take the moments into the coordinates of the gauges that have just had their first."""
        for action in self._started:
            for member, key, name in self._coordinates(action):
                rule, moments = self._clocks[member.slot].rule, self.moments[member.slot]
                if any(moments[name].any() for name in rule.moments):
                    _convert_(moments, rule, key, self.gauges[action][name], undo=False)
        self._started = []

    def _coordinates(self, action: Action) -> list[tuple[Member, str, str]]:
        return records_of(action, self._clocks)

    def _take_gauges(self, saved: list[State]) -> list[Action]:
        """Move each gauge's state out of `saved`. Returns the gauges that had to start anew."""
        if not self._stack.actions:
            return []
        recorded, started = fresh_states(self._stack), []
        self.gauges = dict(recorded)
        for action in reversed(self._stack.actions):
            fresh, prefix, first = self.gauges[action], gauge_prefix(action), action.members[0]
            own = {
                k.removeprefix(prefix): v
                for k, v in saved[first.slot].items()
                if k.startswith(prefix)
            }
            records = [(saved[m.slot], key, name) for m, key, name in self._coordinates(action)]
            needed = {name for name in fresh if not name.startswith("_")} - action.optional
            if needed <= own.keys() and all(
                key in slot and torch.equal(slot[key], own[name]) for slot, key, name in records
            ):
                self.gauges[action] = {n: t for n, t in fresh.items() if n.startswith("_")} | own
                for slot, key, _ in records:
                    del slot[key]
            else:
                started.append(action)
            for name in own:
                del saved[first.slot][prefix + name]
        # A mode is read after other gauges' are removed, so it means something else without them.
        if started or any("." in key for entries in saved for key in entries):
            for action, own in self.gauges.items():
                own |= {name: recorded[action][name] for name in own.keys() & {"mode"}}
        return started

    def _take_moments(self, slot: int, saved: State) -> State:
        """`saved` has only those records of coordinates that no gauge of this stack has kept."""
        pieces, clock = self._stack.slots[slot], self._clocks[slot]
        like = pieces[0].parameter.new_empty((len(pieces), *pieces[0].shape), dtype=pieces[0].dtype)
        moments = {
            n: saved[n] if n in saved else torch.zeros_like(like) for n in clock.rule.moments
        }
        if wrong := [moment for moment in moments.values() if moment.shape != like.shape]:
            raise GaugeError(
                f"The optimizer's state has a moment of shape {tuple(wrong[0].shape[1:])} for "
                f"weights of shape {pieces[0].shape}. It belongs to another model."
            )
        converted = _undo_coordinates_(moments, saved, clock.rule)
        converted |= any(
            m.slot == slot for action in self._started for m, _, _ in self._coordinates(action)
        )
        # Any other state, such as Shampoo's factors, cannot follow a change of coordinates.
        others = clock.rule.start(pieces[0].by_expert(like), clock.settings)
        fitting = (n for n in others.keys() & saved if saved[n].shape == others[n].shape)
        return moments | others | ({} if converted else {name: saved[name] for name in fitting})


def fresh_states(stack: Stack) -> dict[Action, State]:
    """Each gauge's state with no frame yet, holding the mode that the weights have now."""
    weights = stack.copy_of_weights()
    states = {action: action.start(weights) for action in stack.actions}
    paths = forward_paths(stack.actions, weights)
    for action in reversed(stack.actions):
        action.record_(paths, states[action])
    return states


def recut_(entries: Entries, pieces: Sequence[Block], rule: Rule) -> None:
    """If a parameter's moments are filed under other pieces, join them and cut them anew."""
    spans = {key.rpartition("/")[0] for key in entries if key != "step"}
    if spans <= {piece.span for piece in pieces}:
        return
    parameter = pieces[0].parameter
    whole = {
        name: parameter.new_zeros(parameter.shape, dtype=pieces[0].dtype) for name in rule.moments
    }
    for span in spans:
        old = Block.from_span(parameter, span)
        saved = _stacked([old], {parameter: entries})
        _undo_coordinates_(saved, saved, rule)
        for name in rule.moments:
            old.write_([whole[name]], saved[name])
    step = entries.get("step", 0)
    entries.clear()
    entries["step"] = step
    for piece in pieces:
        entries.update({key_of(piece.span, n): piece.stack([t])[0] for n, t in whole.items()})


def records_of(action: Action, clocks: Sequence[Clock]) -> list[tuple[Member, str, str]]:
    """Each member whose moments a gauge transforms, the record's key, and the gauge's entry."""
    return [
        (member, f"@{key}", name)
        for member in action.members
        if action.kind not in clocks[member.slot].rule.commutes_with
        for key, name in action.coordinates(member).items()
    ]


def key_of(span: str, name: str) -> str:
    return f"{span}/{name}" if span else name


def gauge_prefix(action: Action) -> str:
    return f"{action.kind}.{action.members[0].axis}."


def _of_span(entries: Entries, span: str) -> list[str]:
    parts = (key.rpartition("/") for key in entries if key != "step")
    return [name for found, _, name in parts if found == span]


def _stacked(pieces: Sequence[Block], state: Mapping[Tensor, Entries]) -> State:
    """A copy of the pieces' entries. The layout has stacked only pieces with the same ones."""
    first, entries = pieces[0], [state.get(piece.parameter, {}) for piece in pieces]
    found = {}
    for name in _of_span(entries[0], first.span):
        tensors = [own[key_of(first.span, name)].to(first.parameter.device) for own in entries]
        stacked = torch.stack(tensors).contiguous()
        found[name] = stacked.to(first.dtype) if stacked.is_floating_point() else stacked
    return found


def _undo_coordinates_(moments: State, records: State, rule: Rule) -> bool:
    """Take moments back to their parameter's own coordinates. Returns whether they were in any."""
    keys = [key for key in records if key.startswith("@")]
    for key in keys:
        _convert_(moments, rule, key, records[key], undo=True)
    return bool(keys)


def _convert_(moments: State, rule: Rule, key: str, change: Tensor, undo: bool) -> None:
    """A first moment changes like a gradient, and a second one by the squares of those entries."""
    if (match := _COORDINATES.fullmatch(key)) is None:
        raise GaugeError(
            "The optimizer's moments cannot be converted to or from these gauges and options, as "
            "under scale_step='log_norm'. Call optimizer.state.clear() to start them afresh."
        )
    member = Member(0, int(match[2]), int(match[3] or 1))
    for name, power in rule.moments.items():
        moment = moments[name]
        if match[1] == "scale":
            factor = (change * member.power * (1 if undo else -1)).exp()
            for _ in range(power):  # its square could overflow
                moment.mul_(member.spread(factor, moment.ndim))
        else:
            moment.copy_(member.turn((change if undo else change.mT) ** power, moment))
