"""What the scale gauges share: a producer times c, and its consumers over c ** degree."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...errors import GaugeError
from ...rule import State
from ..action import Action, Position, is_alive, uniform
from ..block import Block, Side, members_of
from ..gauge import Gauge
from ..member import Member, Tensors
from ..scaling import Paths, Scaling, is_zero

if TYPE_CHECKING:
    from ...discovery.gradient import Gradient

# A channel starts *small* if one side is this much below the other, and their mean below this size.
# Holding that ratio while the channel grows would blow its larger side up, beyond float16's range.
SMALL_RATIO = 256
SMALL_SIZE = 1 / 8

TOLERANCE = 1e-3  # true gauges leave about 1e-6 in float32, false ones above 1e-2
NEAREST = 6  # any subset of this many following layers may be a producer's consumers,
FARTHEST = 40  # or all of those up to this many


@dataclass(frozen=True, eq=False)
class Scale(Action):
    """The generator is `log c`, [n, channels]. The mode is `log |incoming| - log |outgoing|`."""

    optional = frozenset({"cap"})

    @classmethod
    def between(cls, producer: Side, consumers: Side, degree: int) -> Gauge:
        if not (producer and consumers and degree >= 1):
            raise GaugeError(f"A {cls.kind} gauge needs two sides and a degree of 1 or more.")
        members = members_of(blocks := (*producer, *consumers))
        if len(set(channels := [block.channels for block in blocks])) > 1:
            raise GaugeError(f"The blocks of a {cls.kind} gauge differ in channels: {channels}.")
        members = [m if m.slot < len(producer) else m._replace(power=-degree) for m in members]
        return Gauge(cls(tuple(members)), blocks)

    @property
    def producers(self) -> tuple[Member, ...]:
        return tuple(member for member in self.members if member.power > 0)

    @property
    def consumers(self) -> tuple[Member, ...]:
        return tuple(member for member in self.members if member.power < 0)

    @property
    def degree(self) -> int:
        """The homogeneity of what lies between the sides: 2 for squared ReLU, else 1."""
        return -self.members[-1].power

    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        scaling = Scaling()
        scaling.logs[self] = generator
        scaling.apply_(weights)

    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        terms = [m.power * m.total(weights[m.slot] * grads[m.slot]) for m in self.members]
        return torch.stack(terms).sum(0)

    def vertical_noise_scale(self, weights: Tensors, grads: Tensors) -> Tensor:
        terms = [(weights[m.slot] * grads[m.slot]).flatten(1).norm(dim=1) for m in self.members]
        return torch.stack(terms).norm(dim=0)

    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        like = weights[self.members[0].slot]
        noise = uniform((len(like), self.dimension(weights)), like, rng)
        # Every channel moves far: a clipped activation shows only at a large scale.
        return spread * (noise + noise.sign()) / 2

    def dimension(self, weights: Tensors) -> int:
        return weights[self.members[0].slot].shape[self.members[0].axis + 1]

    def anchor_forward(self, scaling: Scaling, state: State) -> None:
        incoming = scaling.log_norm(self, self.producers)
        scaling.unknown[self] = unknown = is_zero(incoming)
        scaling.logs[self] = -incoming.masked_fill(unknown, 0)

    def anchor_backward(self, scaling: Scaling, state: State) -> None:
        """A channel with two zero sides stays unknown. It has no gradient, so any scale serves."""
        outgoing = scaling.log_norm(self, self.consumers)
        found = scaling.unknown[self] & ~is_zero(outgoing)
        scaling.logs[self] = torch.where(found, outgoing / self.degree, scaling.logs[self])
        scaling.unknown[self] = scaling.unknown[self] & ~found

    def start(self, weights: Tensors) -> State:
        like = weights[self.members[0].slot]
        return {"frame": like.new_zeros(len(like), self.dimension(weights))}

    def coordinates(self, member: Member) -> dict[str, str]:
        return {f"scale{member.axis}^{member.power}": "frame"}

    def trace_forward_(self, paths: Paths) -> None:
        paths.traced[self] = incoming = paths.forward.log_norm(self, self.producers)
        paths.forward.logs[self] = -incoming

    @abstractmethod
    def outgoing(self, paths: Paths) -> Tensor:
        """The `log |outgoing|` of its mode. No gauge that is held after it may change that."""

    def mode(self, paths: Paths) -> Tensor:
        return paths.traced[self] - self.outgoing(paths)

    def record_(self, paths: Paths, state: State) -> None:
        incoming, outgoing = paths.traced[self], self.outgoing(paths)
        state["mode"] = mode = incoming - outgoing
        size = incoming - mode / (1 + self.degree)  # of both sides, were they balanced
        small = (mode.abs() > math.log(SMALL_RATIO)) & (size < math.log(SMALL_SIZE))
        if small.any():
            state["cap"] = torch.maximum(incoming, outgoing).masked_fill(~small, math.inf)

    def hold_(self, paths: Paths, state: State) -> None:
        """A channel that started small keeps its larger side, until the other has caught up."""
        incoming, outgoing, degree = paths.traced[self], self.outgoing(paths), self.degree
        balanced = (outgoing - incoming).div_(1 + degree)
        move = balanced.add(state["mode"], alpha=1 / (1 + degree))
        if "cap" in state:
            lowest = torch.minimum((outgoing - state["cap"]) / degree, balanced)
            move = move.clamp(lowest, torch.maximum(state["cap"] - incoming, balanced))
        paths.leaving.logs[self] = move
        state["frame"].copy_(-move)  # the frame follows, so the mode never affects a step

    def alive(self, canonical: Tensors) -> Tensor:
        incoming, outgoing = self.squared_sides(canonical)
        return is_alive((incoming**self.degree * outgoing) ** (0.5 / (1 + self.degree)))

    def leak(self, before: Position, after: Position) -> tuple[Tensor, Tensor]:
        """In the metric `|dW|^2 / |W|^2`, summed over each channel's two sides."""
        moved = (after.mode - before.mode).square()
        change = self.squared_sides(self.changes(before, after))
        relative = (change / self.squared_sides(before.weights)).sum(0)
        vertical = moved.nansum() * (1 + self.degree**2) / (1 + self.degree) ** 2
        return vertical, relative.where(moved.isfinite(), 0).sum()

    def squared_sides(self, tensors: Tensors) -> Tensor:
        """The squared norm of each channel's producers and of its consumers, [2, n, channels]."""
        sides = (self.producers, self.consumers)
        sums = [torch.stack([m.total(tensors[m.slot].square()) for m in s]).sum(0) for s in sides]
        return torch.stack(sums)


def find_consumers(
    gradient: "Gradient", position: int, producer: Sequence[Block]
) -> tuple[list[Block], int] | None:
    """Later layers whose signatures sum to the producer's over some degree, and that degree."""
    later = gradient.layers[position + 1 : position + 1 + FARTHEST]
    readers = [b for layer in later for b in layer.readers() if b.channels == producer[0].channels]
    if not readers:
        return None
    target, subsets = gradient.signature(producer), _subsets(min(len(readers), FARTHEST))
    readers = readers[:FARTHEST]
    sums = subsets @ torch.stack([gradient.signature([block]) for block in readers])
    for degree in (1, 2):
        fits = (target - degree * sums).norm(dim=1) < TOLERANCE * target.norm()
        if fits.any():
            chosen = subsets[fits][0].tolist()
            return [block for block, used in zip(readers, chosen, strict=True) if used], degree
    return None


def _subsets(count: int) -> Tensor:
    """Rows of zeros and ones, [subsets, count], with subsets of nearer layers first."""
    near = min(count, NEAREST)
    masks = [*range(1, 2**near), *(2**length - 1 for length in range(near + 1, count + 1))]
    return (torch.tensor(masks)[:, None] >> torch.arange(count) & 1).float()
