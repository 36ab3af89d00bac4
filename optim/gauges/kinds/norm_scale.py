"""The scale of a norm's channel: its gain and bias against that column of all that read it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...errors import GaugeError
from ...rule import State
from ..block import Side
from ..gauge import Gauge
from ..member import Tensors
from ..scaling import Paths, Scaling, is_zero
from .scale import Scale, find_consumers

if TYPE_CHECKING:
    from ...discovery.gradient import Gradient

SMALLEST_GAIN = 1 / 32  # a norm whose gains are all below this is a small start, and says nothing
NEAR_ONE = 2.0  # typical gains within this factor of 1 count as 1
# If the consumers' folded rows start below the first of these norms, they keep the second, and the
# gains stay small. Folded, they would leave the next layer only its bias, and half its ReLUs dead.
SMALL_ROWS, ROW_FLOOR = 1 / 20, 1 / 2


def norm_scale(norm: Side, consumers: Side, *, offset: float = 0.0) -> Gauge:
    """A norm's channels, e.g. `norm_scale(outputs(norm), inputs(q, k, v))`.

    `offset=1` is for norms that multiply by `1 + gain`.
    """
    return NormScale.between([replace(norm[0], offset=offset), *norm[1:]], consumers, 1)


@dataclass(frozen=True, eq=False)
class NormScale(Scale):
    """The canonical point folds the gains into the consumers, leaving `|gain, bias| = gain_size`.

    A consumer's effective rate is proportional to that size. No invariant can tell which rate
    suited the point that a pretrained model came at, so the size is a setting, like the rate.
    Measurements always use 1.
    """

    kind = "norm_scale"
    stage = 1
    gain_size: float = 1.0

    @classmethod
    def propose(cls, gradient: "Gradient") -> Iterator[Gauge]:
        for position, layer in enumerate(gradient.layers):
            for offset in (0.0, 1.0) if layer.weight.ndim == 1 else ():
                gain, *bias = layer.outputs()
                match = find_consumers(gradient, position, [replace(gain, offset=offset), *bias])
                if match and match[1] == 1:
                    yield norm_scale([gain, *bias], match[0], offset=offset)

    @classmethod
    def calibrate(cls, gauges: Sequence[Gauge], gain_size: float | None) -> Sequence[Gauge]:
        if gain_size is not None and not 0 < gain_size < math.inf:
            raise GaugeError(f"gain_size must be positive, not {gain_size}.")
        size = gain_size or _typical_gain(gauges)
        return [replace(gauge, action=replace(gauge.action, gain_size=size)) for gauge in gauges]

    def describe(self) -> str:
        return "" if self.gain_size == 1 else f"gains of size {self.gain_size:g}"

    def anchor_forward(self, scaling: Scaling, state: State) -> None:
        super().anchor_forward(scaling, state)
        scaling.logs[self] = scaling.logs[self] + state.get("log_size", 0) * ~scaling.unknown[self]

    def balance(self, scaling: Scaling, state: State) -> None:
        """With `P = |gain| |columns|`, take `|gain|^-2 = gain_size^-2 + (floor / P)^2`."""
        # A centred head is known only to the round-off of its mean row, and must not be magnified.
        if "log_floor" not in state or scaling.centred & {m.slot for m in self.members}:
            return
        incoming, outgoing = (scaling.log_norm(self, s) for s in (self.producers, self.consumers))
        floor, product = state["log_floor"], incoming + outgoing
        columns_per_row = state["_columns_per_row"]
        rows = (product - state["log_size"]).exp().square().mean(1, True).sqrt() / columns_per_row
        chosen = torch.where(rows < SMALL_ROWS, (ROW_FLOOR * columns_per_row).log(), -math.inf)
        floor.copy_(floor.where(~floor.isnan(), chosen))
        gain = -torch.logaddexp(-2 * state["log_size"], 2 * (floor - product)) / 2
        keep = is_zero(outgoing) | floor.isinf() | scaling.unknown[self]
        scaling.logs[self] = torch.where(keep, scaling.logs[self], gain - incoming)

    def start(self, weights: Tensors) -> State:
        state = super().start(weights)
        size = torch.full_like(state["frame"][:, :1], math.log(self.gain_size))
        rows = sum(weights[m.slot].shape[2 - m.axis] for m in self.consumers)
        columns_per_row = (rows / self.dimension(weights)) ** 0.5  # the ratio of their norms
        return state | {
            "log_size": size,
            "log_floor": size * math.nan,  # the first `balance` decides it
            "_columns_per_row": size.new_full((), columns_per_row),
        }

    def outgoing(self, paths: Paths) -> Tensor:
        return paths.leaving.log_norm(self, self.consumers)


@torch.no_grad()
def _typical_gain(gauges: Sequence[Gauge]) -> float:
    """The gains' geometric mean as a power of two, or 1 unless it is clearly far from that.

    Each norm counts once, however wide it is. Random moves along the orbit change a mean of
    logarithms little, so twins read the same size.
    """
    sizes = []
    for gauge in gauges:
        blocks = [gauge.blocks[member.slot] for member in gauge.action.producers]
        size = torch.cat([block.read([block.parameter]).cpu() for block in blocks]).norm(dim=0)
        sizes += [size] * bool(size.max() > SMALLEST_GAIN)
    if sum(map(len, sizes)) < 2:
        return 1.0
    logs = torch.cat(sizes).clamp_min(SMALLEST_GAIN**2).log2()
    shares = torch.cat([torch.ones_like(size) / len(size) for size in sizes]) / len(sizes)
    mean, error = float(shares @ logs), float(logs.std() * shares.norm())
    return 2.0 ** round(mean) if abs(mean) > math.log2(NEAR_ONE) + 3 * error else 1.0
