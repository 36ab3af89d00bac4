"""Group parameters into what must step together, and stack the groups that are alike.

Gauges cut fused parameters into *pieces*, and tie pieces into *components*: in a transformer, an
attention layer with its norm is one. Components of one shape form a *stack*, computed as a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, groupby, pairwise

from torch import Tensor

from .errors import GaugeError
from .gauges import Action, Block, Cut, Gauge
from .stack import Stack

# Numbers in a stack. A CPU is fastest while a stack fits its cache; a GPU wants few launches.
CPU_STACK_SIZE = 2**20
GPU_STACK_SIZE = 2**26


def stacks(
    parameters: Iterable[Tensor],
    gauges: Sequence[Gauge],
    key: Callable[[Block], Hashable] = id,
    listed: Callable[[Block], bool] = lambda _: False,
) -> list[Stack]:
    """Lay `parameters` out in stacks.

    Args:
        parameters: They must include all that the gauges move.
        gauges: What ties them together.
        key: Only pieces with equal keys share a slot; by default none do.
        listed: Whether a parameter that no gauge moves should have a slot to itself, and so be
            stepped in its own memory, in a stack that merely lists many such.
    """
    blocks: dict[Tensor, list[Block]] = {parameter: [] for parameter in parameters}
    for gauge in gauges:
        for block in gauge.blocks:
            blocks[block.parameter].append(block)
    pieces = {parameter: pieces_of(parameter, found) for parameter, found in blocks.items()}

    alike: dict[Hashable, list[tuple[list[Block], tuple[Action, ...]]]] = defaultdict(list)
    lists: dict[Hashable, list[Block]] = defaultdict(list)
    for members, actions in _components(pieces, _in_order(gauges)):
        if not actions and members[0].is_plain and listed(members[0]):
            lists[members[0].parameter.device, members[0].parameter.grad is None] += members
        else:
            forms = [action.form for action in actions] + [(_form(p), key(p)) for p in members]
            alike[tuple(forms)].append((members, actions))

    result = []
    for components in alike.values():
        first, size = components[0][0][0], sum(piece.size for piece in components[0][0])
        for part in _parts([size] * len(components), first):
            slots = zip(*(members for members, _ in components[part]), strict=True)
            result.append(Stack(list(slots), components[part][0][1]))
    for members in lists.values():
        for part in _parts([piece.size for piece in members], members[0]):
            result.append(Stack([(piece,) for piece in members[part]], ()))
    return result


def _parts(sizes: Sequence[int], piece: Block) -> Iterator[slice]:
    """Consecutive runs that each fit a stack on the piece's device, or have one item."""
    limit = CPU_STACK_SIZE if piece.parameter.is_cpu else GPU_STACK_SIZE
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, None)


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


def _form(piece: Block) -> Hashable:
    tensor = piece.parameter
    return tensor.shape, tensor.dtype, tensor.device, piece.axis, piece.span, piece.offset


def pieces_of(parameter: Tensor, blocks: list[Block]) -> list[Block]:
    """`parameter`, divided at every edge of its blocks."""
    experts = next((block.experts for block in blocks), None)
    if not (cut := [(block, block.cut) for block in blocks if block.cut]):
        offset = max((block.offset for block in blocks), default=0.0)
        return [Block(parameter, offset=offset, experts=experts)]
    first, groups = cut[0][0], cut[0][1].groups
    edges = sorted({0, first.length // groups, *(edge for _, span in cut for edge in span[:2])})
    return [replace(first, cut=Cut(*span, groups)) for span in pairwise(edges)]


def _in_order(gauges: Sequence[Gauge]) -> list[Gauge]:
    """The gauges by stage, and within a stage from the input of each chain to its output."""
    ordered = []
    by_stage = sorted(gauges, key=lambda gauge: gauge.action.stage)
    for _, group in groupby(by_stage, lambda gauge: gauge.action.stage):
        stage, readers = list(group), defaultdict[Tensor, list[Gauge]](list)
        for gauge in stage:
            for member in gauge.action.consumers:
                readers[gauge.blocks[member.slot].parameter].append(gauge)
        earlier = {
            gauge: [
                g for m in gauge.action.producers for g in readers[gauge.blocks[m.slot].parameter]
            ]
            for gauge in stage
        }
        try:
            ordered += TopologicalSorter(earlier).static_order()
        except CycleError:
            raise GaugeError("Gauges that feed each other in a loop have no frame.") from None
    return ordered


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
