"""Group parameters into what must step together, and stack the groups that are alike.

Gauges cut fused parameters into *pieces*, and tie pieces into *components*: in a transformer, an
attention layer with its norm is one. Components of one shape form a *stack*, computed as a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, pairwise

import torch
from torch import Tensor

from .errors import GaugeError
from .gauges import Action, Block, Cut, Gauge, Rescale, Rotation

# Numbers in a stack. A CPU is fastest while a stack fits its cache; a GPU wants few launches.
CPU_STACK_SIZE = 2**22
GPU_STACK_SIZE = 2**26


@dataclass(frozen=True)
class Stack:
    """Components of one shape: `slots[s][i]` is piece `s` of component `i`."""

    slots: list[tuple[Block, ...]]
    actions: tuple[Action, ...]

    @cached_property
    def _borrowed(self) -> list[bool]:
        """The slots that need no working copy: one whole parameter, which no frame moves."""
        moved = {m.slot for a in self.actions if not isinstance(a, Rotation) for m in a.members}
        return [
            len(slot) == 1 and index not in moved and slot[0].is_plain
            for index, slot in enumerate(self.slots)
        ]

    def weights(self) -> list[Tensor]:
        """The weights, one [n, ...] tensor a slot. Whatever a frame moves is a copy."""
        return [
            slot[0].parameter.detach()[None]
            if borrowed
            else slot[0].read([piece.parameter for piece in slot])
            for slot, borrowed in zip(self.slots, self._borrowed, strict=True)
        ]

    def grads(self) -> list[Tensor]:
        """The gradients likewise, with zeros for missing ones."""
        return [
            _grad(slot[0].parameter)[None]
            if borrowed
            else slot[0].stack([_grad(piece.parameter) for piece in slot])
            for slot, borrowed in zip(self.slots, self._borrowed, strict=True)
        ]

    def write_(self, weights: Sequence[Tensor]) -> None:
        for slot, borrowed, stacked in zip(self.slots, self._borrowed, weights, strict=True):
            if not borrowed:
                slot[0].write_([piece.parameter for piece in slot], stacked)


def stacks(
    parameters: Iterable[Tensor],
    gauges: Sequence[Gauge],
    key: Callable[[Tensor], Hashable] = id,
) -> list[Stack]:
    """Lay `parameters` out in stacks. Only equal `key`s share a slot; by default none do."""
    blocks: dict[Tensor, list[Block]] = {parameter: [] for parameter in parameters}
    for gauge in gauges:
        for block in gauge.blocks:
            blocks[block.parameter].append(block)
    pieces = {parameter: _pieces(parameter, found) for parameter, found in blocks.items()}

    alike: dict[Hashable, list[list[Block]]] = defaultdict(list)
    for members, actions in _components(pieces, _inputs_first(gauges)):
        alike[actions, tuple((_form(p), key(p.parameter)) for p in members)].append(members)

    result = []
    for (actions, _), components in alike.items():  # pyright: ignore[reportGeneralTypeIssues]
        first = components[0]
        limit = CPU_STACK_SIZE if first[0].parameter.is_cpu else GPU_STACK_SIZE
        count = max(1, limit // max(1, sum(piece.size for piece in first)))
        for start in range(0, len(components), count):
            result.append(
                Stack(list(zip(*components[start : start + count], strict=True)), actions)
            )
    return result


def check_compatible(gauges: Sequence[Gauge]) -> None:
    """Refuse gauges that cannot be held together."""
    sharing: dict[Tensor, list[Gauge]] = defaultdict(list)
    for gauge in gauges:
        for parameter in {block.parameter for block in gauge.blocks}:
            sharing[parameter].append(gauge)
    for group in sharing.values():
        for a, b in combinations(group, 2):
            if a.clashes(b):
                raise GaugeError(f"{a} and {b} move the same channels; keep one of them.")


def _grad(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _form(piece: Block) -> Hashable:
    tensor = piece.parameter
    return tensor.shape, tensor.dtype, tensor.device, piece.axis, piece.cut, piece.offset


def _pieces(parameter: Tensor, blocks: list[Block]) -> list[Block]:
    """`parameter`, divided at every edge of its blocks."""
    cuts = [(block.axis, block.cut) for block in blocks if block.cut]
    if not cuts:
        return [Block(parameter, offset=max((block.offset for block in blocks), default=0.0))]
    axis, groups = cuts[0][0], cuts[0][1].groups
    edges = {0, parameter.shape[axis] // groups, *(edge for _, cut in cuts for edge in cut[:2])}
    return [Block(parameter, axis, Cut(*span, groups)) for span in pairwise(sorted(edges))]


def _inputs_first(gauges: Sequence[Gauge]) -> list[Gauge]:
    """The gauges, with each chain of rescalings in order from its input to its output."""
    readers: dict[Tensor, list[Gauge]] = defaultdict(list)
    chained = {gauge: gauge.action for gauge in gauges if isinstance(gauge.action, Rescale)}
    for gauge, action in chained.items():
        for member in action.consumers:
            readers[gauge.blocks[member.slot].parameter].append(gauge)
    earlier = {
        gauge: [g for m in action.producers for g in readers[gauge.blocks[m.slot].parameter]]
        for gauge, action in chained.items()
    }
    try:
        chains = list(TopologicalSorter(earlier).static_order())
    except CycleError:
        raise GaugeError("Rescale gauges that feed each other in a loop have no frame.") from None
    return [gauge for gauge in gauges if gauge not in chained] + chains


def _components(
    pieces: dict[Tensor, list[Block]], gauges: Sequence[Gauge]
) -> Iterable[tuple[list[Block], tuple[Action, ...]]]:
    """Each set of pieces that gauges tie together, with its actions in terms of its own slots."""

    def covered(block: Block) -> list[Block]:
        return [piece for piece in pieces[block.parameter] if block.cut in (None, piece.cut)]

    everything = [piece for parts in pieces.values() for piece in parts]
    tied = {piece: {piece} for piece in everything}
    for gauge in gauges:
        union = set().union(*(tied[piece] for block in gauge.blocks for piece in covered(block)))
        tied.update(dict.fromkeys(union, union))

    slots: dict[int, dict[Block, int]] = defaultdict(dict)
    for piece in everything:
        component = slots[id(tied[piece])]
        component[piece] = len(component)
    actions: dict[int, list[Action]] = defaultdict(list)
    for gauge in gauges:
        component = id(tied[covered(gauge.blocks[0])[0]])
        members = tuple(
            member._replace(slot=slots[component][piece])
            for member in gauge.action.members
            for piece in covered(gauge.blocks[member.slot])
        )
        actions[component].append(replace(gauge.action, members=members))
    return [(list(members), tuple(actions[component])) for component, members in slots.items()]
