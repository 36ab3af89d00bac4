"""A symmetry of one model, and the collection of them that prints as a table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args, overload

import torch
from torch import Tensor, nn

from ..errors import GaugeError
from .action import Action, Kind
from .block import Block

KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True, eq=False, repr=False)
class Gauge:
    """A continuous change of `blocks` that leaves the loss alone. Slots index the blocks."""

    action: Action
    blocks: tuple[Block, ...]

    @property
    def kind(self) -> Kind:
        return self.action.kind

    @property
    def dimension(self) -> int:
        """The dimension of the orbit: how many dead directions this gauge accounts for."""
        return self.action.dimension([b.read([b.parameter.to("meta")]) for b in self.blocks])

    @torch.no_grad()
    def randomize_(
        self,
        spread: float = 1.0,
        generator: torch.Generator | None = None,
        stand_ins: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        """Move the parameters to a random point of their orbit.

        Args:
            spread: The largest shift, and the logarithm of the largest scale.
            generator: A CPU random generator, in place of the global one.
            stand_ins: A tensor to move in place of each parameter.
        """
        targets = [[stand_ins[b.parameter] if stand_ins else b.parameter] for b in self.blocks]
        weights = [block.read(target) for block, target in zip(self.blocks, targets, strict=True)]
        with torch.autocast(weights[0].device.type, enabled=False):
            self.action.flow_(weights, self.action.random(weights, spread, generator))
        for block, target, weight in zip(self.blocks, targets, weights, strict=True):
            block.write_(target, weight)

    def clashes(self, other: "Gauge") -> bool:
        """Whether the two move the same channels in ways that no one frame can undo."""
        first, second = self.action, other.action
        can_share = first.can_share_channels(second) and second.can_share_channels(first)
        for a in self.blocks:
            for b in other.blocks:
                if a.parameter is not b.parameter:
                    continue
                if a.experts != b.experts:
                    return True
                if a.axis != b.axis:
                    if a.cut and b.cut:
                        return True
                elif a.cut != b.cut:
                    if _overlap(a, b):
                        return True
                elif not can_share:
                    return True
        return False

    def __repr__(self) -> str:
        shapes = ", ".join(f"{tuple(block.parameter.shape)}{block.span}" for block in self.blocks)
        return f"<{self.kind} gauge on {shapes}>"


def _overlap(a: Block, b: Block) -> bool:
    if a.cut is None or b.cut is None or a.cut.groups != b.cut.groups:
        return True
    return a.cut.start < b.cut.stop and b.cut.start < a.cut.stop


class Gauges(Sequence[Gauge]):
    """The gauges of one model. Prints as a table."""

    def __init__(self, gauges: Iterable[Gauge], model: nn.Module) -> None:
        self._gauges = tuple(gauges)
        self._model = model

    def only(self, *kinds: str) -> "Gauges":
        """The gauges of the given kinds."""
        known = tuple(dict.fromkeys([*KINDS, *(gauge.kind for gauge in self)]))
        if unknown := [kind for kind in kinds if kind not in known]:
            raise GaugeError(f"{unknown[0]!r} is not a kind of gauge: choose from {known}.")
        return Gauges([gauge for gauge in self if gauge.kind in kinds], self._model)

    @property
    def coverage(self) -> float:
        """The share of the model's trainable numbers that some gauge moves."""
        parts: dict[Tensor, dict[str, int]] = {}
        for gauge in self:
            for block in gauge.blocks:
                parts.setdefault(block.parameter, {})[block.span] = block.size
        moved = sum(min(p.numel(), sum(sizes.values())) for p, sizes in parts.items())
        return moved / max(1, sum(p.numel() for p in self._model.parameters() if p.requires_grad))

    def summary(self) -> str:
        """One line: how many gauges, and how much of the model they cover."""
        if not self:
            return "no gauges"
        count = f"{len(self)} gauge{'s' * (len(self) > 1)}"
        directions = sum(gauge.dimension for gauge in self)
        facts = [count, f"{directions:,} dead directions", f"{self.coverage:.0%} of the parameters"]
        return ", ".join(dict.fromkeys(filter(None, facts + [g.action.describe() for g in self])))

    def __repr__(self) -> str:
        names: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        rows = [("kind", "dimension", "moves")] if self else []
        for gauge in self:
            moves = (names[b.parameter].removesuffix(".weight") + b.span for b in gauge.blocks)
            rows.append((gauge.kind, f"{gauge.dimension:,}", ", ".join(moves)))
        lines = [f"{kind:<13}  {dimension:>9}  {moves}" for kind, dimension, moves in rows]
        return "\n".join([*lines, self.summary()])

    @overload
    def __getitem__(self, index: int) -> Gauge: ...
    @overload
    def __getitem__(self, index: slice) -> "Gauges": ...
    def __getitem__(self, index: int | slice) -> "Gauge | Gauges":
        if isinstance(index, slice):
            return Gauges(self._gauges[index], self._model)
        return self._gauges[index]

    def __iter__(self) -> Iterator[Gauge]:
        return iter(self._gauges)

    def __len__(self) -> int:
        return len(self._gauges)
