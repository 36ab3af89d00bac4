"""Which axes of which tensors hold the same units, found from gradients.

Where neighbouring units have equal weights in every tensor, they get equal gradients. Give those of
one axis different weights, and the gradients differ along just the axes that hold the same units.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..balancing import Heads
from ..discovery.trial import Trial, Weights
from ..gauges import Block, Gauge
from ..layout import pieces_of
from .symmetries import Permutation, is_among

ROUND_OFF = 10  # a gradient's, as a multiple of the trial's tolerance


def find_permutations(trial: Trial, gauges: Sequence[Gauge]) -> list[Permutation]:
    """The confirmed permutations of heads, and then of units. Each costs a few backward passes."""
    axes, every = _axes(trial, gauges), Heads.among(gauges)
    paired = cache(lambda count: _PairedUnits(trial, axes, count))
    seeds = [(heads.blocks[0], heads.action.heads) for heads in every]
    seeds += [(axis, axis.channels) for axis in axes if axis.parameter.ndim > 1]
    turned = [block for heads in every for block in heads.blocks]

    proposed: list[Permutation] = []
    claimed: list[Block] = []
    for number, (seed, count) in enumerate(seeds):
        is_head = number < len(every)
        if count < 2 or is_among(seed, claimed) or (not is_head and is_among(seed, turned)):
            continue
        blocks = paired(count).sharing_units_with(seed)
        if blocks and not any(is_among(block, claimed) for block in blocks):
            claimed += blocks
            within = [heads for heads in every if is_among(heads.blocks[0], blocks)]
            within = [heads for heads in within if heads.action.heads == count]
            proposed.append(Permutation(tuple(blocks), count, rotations=tuple(within)))

    rng = torch.Generator().manual_seed(0)

    def confirmed(candidates: Sequence[Permutation]) -> list[Permutation]:
        return trial.confirmed(candidates, lambda p, weights: p.randomize_(weights, rng))

    found = confirmed(proposed + [queries for p in proposed if (queries := _grouped_queries(p))])
    # Between two linear layers, a unit's sign is as free as its scale. An odd activation frees it.
    flips = {_with_signs(p, gauges): p for p in found if not p.rotations and p.groups == 1}
    signed = {flips[candidate]: candidate for candidate in confirmed(list(flips))}
    return [signed.get(permutation, permutation) for permutation in found]


class _PairedUnits:
    """Weights at which units 2i and 2i + 1 are equal, on every axis that divides into `count`."""

    def __init__(self, trial: Trial, axes: Sequence[Block], count: int) -> None:
        self._trial, self._count = trial, count
        self._axes = axes = [axis for axis in axes if axis.channels % count == 0]
        grads = trial.gradient(self._paired(but=()))
        sizes = {a: float(a.view(grads[a.parameter]).norm()) for a in axes if a.parameter in grads}
        floor = trial.tolerance * max(sizes.values(), default=0.0)
        live = [axis for axis, size in sizes.items() if size > floor]
        self._inert = [axis for axis in axes if axis not in live]
        self._symmetric = [axis for axis in live if not self._differs(grads, axis)]

    def sharing_units_with(self, seed: Block) -> list[Block]:
        """Every axis that holds the seed's units. There is none if they cannot change places."""
        parted: list[Block] = []
        blocks = [axis for axis in self._symmetric if is_among(axis, [seed])]
        while len(blocks) > len(parted):  # what writes them shows in what reads them, and back
            parted = blocks
            grads = self._trial.gradient(self._paired(but=parted))
            blocks = [a for a in self._symmetric if a in parted or self._differs(grads, a)]
        return blocks + [axis for axis in self._inert if self._follows(axis, blocks)]

    def _paired(self, but: Sequence[Block]) -> Weights:
        weights, twins = self._trial.copy_of_weights(), torch.arange(self._count) // 2 * 2
        for axis in (axis for axis in self._axes if axis not in but):
            units = axis.rows(weights[axis.parameter]).reshape(self._count, -1)
            axis.write_rows_(weights[axis.parameter], units[twins])
        return weights

    def _follows(self, axis: Block, blocks: Sequence[Block]) -> bool:
        """Whether an axis without a gradient, as a key bias or a buffer is, goes with `blocks`."""
        if (parameter := self._trial.companions.get(axis.parameter)) is not None:
            return is_among(Block(parameter), blocks)
        layers = (layer for layer in self._trial.layers if layer.bias is axis.parameter)
        return any(is_among(layer.outputs(axis.cut)[0], blocks) for layer in layers)

    def _differs(self, grads: Weights, axis: Block) -> bool:
        units = axis.rows(grads[axis.parameter]).reshape(self._count, -1)
        difference = units[0:-1:2] - units[1::2]
        return bool(difference.norm() > ROUND_OFF * self._trial.tolerance * units.norm())


def _axes(trial: Trial, gauges: Sequence[Gauge]) -> list[Block]:
    """Each axis of each tensor, in pieces where gauges have shown it to be fused."""
    cut: dict[tuple[Tensor, int], list[Block]] = defaultdict(list)
    for block in (block for gauge in gauges for block in gauge.blocks):
        if block.cut and not block.experts:
            cut[block.parameter, block.axis].append(block)
    return [
        replace(piece, axis=axis)
        for tensor in trial.weights
        for axis in range(tensor.ndim)
        for piece in pieces_of(tensor, cut[tensor, axis])
    ]


def _grouped_queries(heads: Permutation) -> Permutation | None:
    """The order of the query heads that share a key head."""
    head_dim = next((rotation.action.head_dim for rotation in heads.rotations), None)
    most = max(block.channels for block in heads.blocks)
    if head_dim is None or most <= heads.count * head_dim:
        return None
    blocks = tuple(block for block in heads.blocks if block.channels == most)
    return Permutation(blocks, most // head_dim, groups=heads.count)


def _with_signs(units: Permutation, gauges: Sequence[Gauge]) -> Permutation:
    for gauge in gauges:
        if gauge.kind == "rescale" and all(is_among(b, units.blocks) for b in gauge.blocks):
            return replace(units, signed=gauge.blocks)
    return replace(units, signed=units.blocks)
