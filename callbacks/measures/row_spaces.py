"""Smaller stand-ins for the matrices that meet only a few rows, with the same `J J^T`.

A linear layer's output depends on its weight only within the span of its input's rows. With
`x x^T = R R^T`, adding `R z` to the output differentiates as the weight does, up to an isometry. So
a probe of 128 tokens needs 128 rows of z for a matrix of any width, and no gradient of that matrix.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def in_row_spaces(
    forward: Callable[[], Tensor], weights: Iterable[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """`forward()`, and leaves that stand for `weights`. One used twice stands for itself."""
    weights = list(weights)
    with _RowSpaces(weights) as mode:
        output = forward()
    if any(mode.uses[weight] > 1 for weight in mode.stand_ins):
        with _RowSpaces(w for w in weights if mode.uses[w] == 1) as mode:
            output = forward()
    return output, [mode.stand_ins.get(weight, weight) for weight in weights]


class _RowSpaces(TorchFunctionMode):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.uses: Counter[Tensor] = Counter(dict.fromkeys(weights, 0))
        self.stand_ins: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self._replaced(func, args, kwargs) if torch.is_grad_enabled() else None
        result = func(*args, **kwargs) if result is None else result
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)) or result is None:
            given = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            self.uses.update(x for x in given if x in self.uses)
        return result

    def _replaced(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        position = {F.linear: 1, F.embedding: 1, torch.addmm: 2}.get(func, len(args))
        if position >= len(args) or (weight := args[position]) not in self.uses or weight.ndim != 2:
            return None
        inputs = args[position - 1].detach()
        if func is F.embedding:
            if kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq"):
                return None
            tokens, places = inputs.flatten().unique(return_inverse=True)
            factor = (
                F.one_hot(places, len(tokens)).to(weight) if 2 * len(places) < len(weight) else None
            )
        else:
            rows = inputs.reshape(-1, inputs.shape[-1])
            is_few = 2 * len(rows) <= rows.shape[1] and not kwargs.keys() - {"bias"}
            factor = torch.linalg.qr(rows.T.double(), mode="r").R.T if is_few else None
        if factor is None:
            return None
        output = func(*args[:position], weight.detach(), *args[position + 1 :], **kwargs)
        stand_in = output.new_zeros(factor.shape[1], output.shape[-1], requires_grad=True)
        self.stand_ins[weight] = stand_in
        return output + (factor.to(output) @ stand_in).view_as(output)
