"""One backward pass, and the model's layers in the order in which it used them.

A symmetry makes the gradient orthogonal to its orbit for any input and any loss, so the gradient
of a random function of the output tests every candidate at once.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..gauges import Block, Cut
from ..gauges.member import Member
from ..groups import expert_weights
from ..isolation import Precision, isolated
from .generic import GenericModel
from .heads import HeadPair, find_head_pairs

# Sizes of the stand-in weights, tried in turn: signals die in deep plain networks at the first,
# and saturate in deep residual ones without norms.
GAINS = (0.6, 1.4, 0.25)
SILENT = 1e-6  # a layer whose effect is below this share of the largest one is out of reach
LARGE_OUTPUT = 15  # above the log of any vocabulary; attention is saturated by then

# These take their weight as [in, out]. Hugging Face's Conv1D calls `addmm`.
_TRANSPOSED = ("addmm", "mm", "matmul", "__matmul__", "embedding", "conv_transpose")


@dataclass(frozen=True, eq=False)
class Layer:
    """A trainable weight and its bias: a matrix, a kernel, experts or a norm's gain."""

    weight: Tensor
    bias: Tensor | None
    out_axis: int
    part_biases: Mapping[str, Tensor]  # BEiT and EVA keep `q_bias` and `v_bias` beside fused QKV
    has_experts: bool

    @property
    def is_matrix(self) -> bool:
        return self.weight.ndim > 1 and not self.has_experts

    @property
    def width(self) -> int:
        return self.weight.shape[self.out_axis]

    def outputs(self, cut: Cut | None = None, part: str = "") -> list[Block]:
        bias = [] if self.bias is None else [Block(self.bias, 0, cut)]
        if part in self.part_biases:
            bias.append(Block(self.part_biases[part]))
        return [Block(self.weight, self.out_axis, cut), *bias]

    def inputs(self) -> Block:
        depthwise = self.weight.ndim > 2 and self.weight.shape[1] == 1
        return Block(self.weight, 0 if depthwise else 1 - self.out_axis)

    def readers(self) -> list[Block]:
        """Each way in which it might read channels. Experts are stored either way round."""
        if self.has_experts:
            return [Block(self.weight, axis, experts=units) for axis in (1, 0) for units in (1, 2)]
        return [self.inputs()] * self.is_matrix


class Gradient:
    """The weights and gradients of one pass of the generic model, in float32.

    Attributes:
        layers: The trainable layers that affect the output, in order of first use.
        unreached: Matrices that the example input did not exercise.
        silent_matrices: How many of those were used, but to no effect.
        blown_up: Whether the output is too large to show a symmetry.
        logits: Whether the main output feeds a softmax.
        classes: The size of the main output's last axis.
        confirmed_exactly: Whether candidates will be tried in float64.
    """

    def __init__(self, generic: GenericModel) -> None:
        with isolated(generic.model):
            weights = {p: w.requires_grad_() for p, w in generic.draw(torch.float32)}
            frozen = {p: p.detach() for p in generic.names if p not in weights}
            with _Usage(weights | frozen) as usage:
                outputs = generic.outputs(weights | frozen)
            self._grads = random_gradient(outputs, weights)
        self.classes = outputs[0].shape[-1] if outputs[0].ndim else 1
        self.logits = generic.logits
        self.confirmed_exactly = generic.dtype == torch.float64
        self._weights = {p: weight.detach() for p, weight in weights.items()}
        self._signatures: dict[tuple[Tensor, int, int | None], Tensor] = {}

        effects = {p: self.effect(Block(p)) for p in self._grads}
        self._floor = SILENT * max(effects.values(), default=0.0)
        reached = {p for p, effect in effects.items() if effect > self._floor}
        matrices = [p for p in generic.names if sum(size > 1 for size in p.shape) > 1]
        self.unreached = [p for p in matrices if p not in (usage.ops if p in frozen else reached)]
        self.blown_up = not outputs[0].detach().abs().median() < LARGE_OUTPUT
        self.silent_matrices = sum(p in self._grads for p in self.unreached)
        ops = {parameter: op for parameter, op in usage.ops.items() if parameter in reached}
        self.layers = _layers(generic, ops, self._grads)

    @cached_property
    def head_pairs(self) -> list[HeadPair]:
        return find_head_pairs(self)

    def views(self, block: Block) -> tuple[Tensor, Tensor]:
        """A block's weights and gradient, each as [channels, everything else]."""
        weight, grad = self._weights[block.parameter], self._grads[block.parameter]
        return block.rows(weight), block.rows(grad)

    def effect(self, block: Block) -> float:
        """How much the output depends on a block: the size of `W * grad`."""
        weight, grad = self._weights[block.parameter], self._grads[block.parameter]
        return float((block.view(weight) * block.view(grad)).norm().nan_to_num(0, 0))

    def reaches(self, block: Block) -> bool:
        return self.effect(block) > self._floor

    def signature(self, blocks: Sequence[Block]) -> Tensor:
        """`sum(W * grad)` per channel: the derivative with respect to that channel's log scale."""
        parts = []
        for block in blocks:
            parameter, whole = block.parameter, replace(block, cut=None)
            if (key := (parameter, block.axis, block.experts)) not in self._signatures:
                products = whole.view(self._weights[parameter] * self._grads[parameter])
                total = Member(0, block.axis).total(products.reshape(1, *whole.shape))
                self._signatures[key] = total[0].cpu()
            cut = block.cut
            if cut and block.experts:
                cut = cut._replace(groups=len(parameter))
            part = Block(parameter, 0, cut).view(self._signatures[key]).flatten()
            parts.append(
                part + block.offset * self._grads[parameter].cpu() if block.offset else part
            )
        return torch.stack(parts).sum(0)


def random_gradient(
    outputs: Sequence[Tensor], leaves: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """Of a random linear function of `outputs`, for each parameter whose leaf affects it."""
    total = torch.stack(
        [(x.nan_to_num(0, 0, 0) * torch.randn_like(x)).sum() for x in outputs]
    ).sum()
    if not total.requires_grad:
        return {}
    grads = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
    return {p: g.to_dense() for p, g in zip(leaves, grads, strict=True) if g is not None}


def best_generic_model(
    model: nn.Module, inputs: Any, logits: bool, dtype: torch.dtype
) -> tuple[GenericModel, Gradient]:
    """The first generic model in which every layer in use affects the output, or else the best."""
    faults = {}
    for gain in GAINS:
        generic = GenericModel(model, inputs, logits, dtype, gain)
        gradient = Gradient(generic)
        faults[generic] = gradient.silent_matrices + gradient.blown_up
        if not faults[generic]:
            return generic, gradient
        del gradient
    generic = min(faults, key=faults.__getitem__)
    return generic, Gradient(generic)


class _Usage(Precision):
    """Records the first operation that computes something from each parameter."""

    def __init__(self, stand_ins: Mapping[Tensor, Tensor]) -> None:
        super().__init__(torch.float32)
        self._owners = {stand_in: parameter for parameter, stand_in in stand_ins.items()}
        self.ops: dict[Tensor, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            for position, leaf in enumerate(tree_leaves((args, kwargs))):
                if isinstance(leaf, Tensor) and leaf in self._owners:
                    name = getattr(func, "__name__", "") if position else ""
                    self.ops.setdefault(self._owners[leaf], name)
        return result


def _layers(
    generic: GenericModel, ops: Mapping[Tensor, str], trained: Iterable[Tensor]
) -> list[Layer]:
    by_name = {_plain_name(generic.names[parameter]): parameter for parameter in trained}
    layers, stacked = [], expert_weights(generic.model)
    for weight, op in ops.items():
        owner, dot, leaf = _plain_name(generic.names[weight]).rpartition(".")
        is_token = weight.ndim > 2 and weight.shape[:2].numel() == 1
        if "bias" in leaf or leaf.startswith("b_") or weight.ndim == 0 or is_token:
            continue
        module = generic.model.get_submodule(owner)
        transposed = isinstance(module, nn.Embedding) or op.startswith(_TRANSPOSED)
        out_axis = int(weight.ndim > 1 and transposed and not isinstance(module, nn.Linear))
        bias = by_name.get(owner + dot + leaf.replace("weight", "bias").replace("W_", "b_"))
        if bias is weight or (bias is not None and bias.shape != (weight.shape[out_axis],)):
            bias = None
        beside = {part: owner.removesuffix("qkv") + f"{part}_bias" for part in "qkv"}
        part_biases = {part: by_name[name] for part, name in beside.items() if name in by_name}
        has_experts = weight in stacked and not op.startswith("conv")
        layers.append(Layer(weight, bias, out_axis, part_biases, has_experts))
    return layers


def _plain_name(name: str) -> str:
    """What a parameter was called before it was pruned or parametrized."""
    return re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name).removesuffix("_orig")
