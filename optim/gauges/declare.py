"""One constructor per kind of gauge. They check shapes; `verify_gauges` checks the symmetry."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from ..errors import GaugeError
from .action import Member
from .block import Block, Cut
from .gauge import Gauge
from .heads import RopeRotation, Rotation
from .scale import NormScale, Rescale, Scale
from .shift import LogitShift

Side = Sequence[Block]


def outputs(layer: nn.Module, cut: Cut | None = None) -> list[Block]:
    """What writes a layer's output channels: the rows of its weight, and its bias."""
    parameters = (layer.weight, getattr(layer, "bias", None))
    return [Block(parameter, 0, cut) for parameter in parameters if isinstance(parameter, Tensor)]


def inputs(*layers: nn.Module) -> list[Block]:
    """What reads the layers' input channels: the columns of their weights."""
    return [Block(layer.get_parameter("weight"), 1) for layer in layers]


def logit_shift(head: Side) -> Gauge:
    """The shift of all logits at once, e.g. `logit_shift(outputs(model.head))`."""
    _channels(head)
    return Gauge(LogitShift(_members(head)), tuple(head))


def rescale(producer: Side, consumers: Side, *, degree: int = 1) -> Gauge:
    """Hidden units, e.g. `rescale(outputs(up), inputs(down))`; `degree=2` for squared ReLU."""
    return _scale(Rescale, producer, consumers, degree)


def norm_scale(norm: Side, consumers: Side, *, offset: float = 0.0) -> Gauge:
    """A norm's channels, e.g. `norm_scale(outputs(norm), inputs(q, k, v))`.

    `offset=1` is for norms that multiply by `1 + gain`.
    """
    return _scale(NormScale, [replace(norm[0], offset=offset), *norm[1:]], consumers, 1)


def rotation(first: Side, second: Side, *, head_dim: int, start: int = 0) -> Gauge:
    """Heads turned together, e.g. `rotation(outputs(v), inputs(o), head_dim=64)`.

    Coordinates before `start` stay put, for heads whose first part belongs to RoPE.
    """
    return _rotation(Rotation, [*first, *second], head_dim, [range(start, head_dim)])


def rope_rotation(
    queries: Side, keys: Side, *, head_dim: int, interleaved: bool = False, stop: int | None = None
) -> Gauge:
    """One angle for each RoPE plane in the first `stop` coordinates of a head (default: all).

    A plane is `(2i, 2i + 1)` if `interleaved`, else `(i, i + stop / 2)`.
    """
    half = (stop or head_dim) // 2
    planes = [(2 * i, 2 * i + 1) if interleaved else (i, i + half) for i in range(half)]
    return _rotation(RopeRotation, [*queries, *keys], head_dim, planes)


def _scale(kind: type[Scale], producer: Side, consumers: Side, degree: int) -> Gauge:
    if not (producer and consumers and degree >= 1):
        raise GaugeError(f"A {kind.kind} gauge needs two sides and a degree of 1 or more.")
    blocks = (*producer, *consumers)
    if len(set(channels := _channels(blocks))) > 1:
        raise GaugeError(f"The blocks of a {kind.kind} gauge differ in channels: {channels}.")
    members = _members(blocks)
    members = [m if m.slot < len(producer) else m._replace(power=-degree) for m in members]
    return Gauge(kind(tuple(members)), blocks)


def _rotation(
    kind: type[Rotation], blocks: Side, head_dim: int, cells: Sequence[Sequence[int]]
) -> Gauge:
    channels = _channels(blocks)
    if head_dim < 2 or any(count % head_dim or count % min(channels) for count in channels):
        raise GaugeError(f"Blocks of {channels} channels do not split into heads of {head_dim}.")
    if not cells or any(len(cell) < 2 or not 0 <= cell[0] < cell[-1] < head_dim for cell in cells):
        raise GaugeError(f"A rotation needs two or more of a head's {head_dim} coordinates.")
    heads = min(channels) // head_dim
    return Gauge(kind(_members(blocks), heads, head_dim, tuple(map(tuple, cells))), tuple(blocks))


def _members(blocks: Side) -> tuple[Member, ...]:
    return tuple(Member(slot, block.axis) for slot, block in enumerate(blocks))


def _channels(blocks: Side) -> list[int]:
    if not blocks:
        raise GaugeError("A gauge needs at least one block.")
    for block in blocks:
        shape = tuple(block.parameter.shape)
        if block.axis not in range(min(2, len(shape))):
            raise GaugeError(f"A parameter of shape {shape} has no channels on axis {block.axis}.")
        start, stop, groups = block.cut or Cut(0, shape[block.axis])
        if shape[block.axis] % groups or not 0 <= start < stop <= shape[block.axis] // groups:
            raise GaugeError(f"{block.cut} does not fit axis {block.axis} of shape {shape}.")
    return [block.channels for block in blocks]
