"""A probe batch, shared among ranks and cut into chunks, and the likelihood of a model's output."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...optim.isolation import call
from ..errors import MeasurementError
from .memory import check_memory
from .targets import IGNORED, counted_in_forward, labels_of

Likelihood = Literal["categorical", "gaussian"]
CHUNK_SHARE = 1 / 16  # of the device's memory, for a chunk of more than one sample
EXAMPLES = 4


@dataclass(frozen=True)
class Chunk:
    """Some samples of a probe: their inputs, which targets count, and their numbers."""

    inputs: Any
    mask: Tensor | None
    start: int
    stop: int


class ProbeBatch:
    """This rank's share of a batch. Sums over it do not depend on ranks or chunks.

    Attributes:
        chunks: This rank's samples.
        targets: How many targets count, over all ranks.
        shape: The shape of one sample's output.
        outputs: The number of outputs of the whole batch.
        ranks: How many share it.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        mask: Tensor | None = None,
        chunk_size: int | None = None,
        distributed: bool = False,
    ) -> None:
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        total = len(next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)))
        rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        if total < self.ranks:
            raise MeasurementError(f"{self.ranks} devices cannot share a probe of {total}.")

        def rows(start: int, stop: int) -> Any:
            return tree_map_only(Tensor, lambda x: x[start:stop] if x.ndim else x, inputs)

        self.shape, footprint = try_one(model, rows(0, 1))
        self.outputs = total * self.shape.numel()
        memory = check_memory(
            model, footprint * min(total, chunk_size or 1), "One chunk of the probe"
        )
        size = chunk_size or max(1, int(memory.share(CHUNK_SHARE) / footprint))
        if mask is None and (labels := labels_of(inputs)) is not None:
            if labels.shape == (total, *self.shape[:-1]):
                parts = [(rows(a, a + size), labels[a : a + size]) for a in range(0, total, size)]
                mask = torch.cat([counted_in_forward(model, *part) for part in parts])
            elif IGNORED in labels:
                mask = labels != IGNORED  # refused below
        if mask is not None and mask.shape != (total, *self.shape[:-1]):
            raise MeasurementError(
                f"The mask is {tuple(mask.shape)}, and the targets are {(total, *self.shape[:-1])}."
            )
        self.targets = total * self.shape[:-1].numel() if mask is None else int(mask.sum())
        if not self.targets:
            raise MeasurementError("Every target of the probe batch is ignored.")
        first, last = total * rank // self.ranks, total * (rank + 1) // self.ranks
        spans = [(start, min(last, start + size)) for start in range(first, last, size)]
        self.chunks = [
            Chunk(rows(a, b), None if mask is None else mask[a:b], a, b) for a, b in spans
        ]

    def total_(self, local: Tensor) -> Tensor:
        """`local`, summed over the ranks."""
        if self.ranks > 1:
            dist.all_reduce(local)
        return local


def first_samples(inputs: Any) -> Any:
    """Enough of a batch to find a model's symmetries from."""
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    return tree_map_only(Tensor, lambda x: x[:EXAMPLES] if x.ndim else x, inputs)


def try_one(model: nn.Module, inputs: Any) -> tuple[torch.Size, int]:
    """The shape of one sample's output, and about how many bytes a Fisher product takes for it."""
    weights: dict[Tensor, Tensor] = {p: leaf_of(p) for p in model.parameters() if p.requires_grad}
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        output = output_of(model, weights, inputs)
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    # The graph, its transpose and a pass through them; and a few float64 copies of the output.
    return output.shape[1:], 3 * sum(saved.values()) + 48 * output.numel()


def leaf_of(weight: Tensor) -> Tensor:
    """`weight`'s values as a leaf to differentiate by, even if it is an inference tensor."""
    return (weight.detach().clone() if weight.is_inference() else weight.detach()).requires_grad_()


def output_of(model: nn.Module, stand_ins: Mapping[Tensor, Tensor], inputs: Any) -> Tensor:
    output = call(model, stand_ins, inputs)
    output = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    )
    if not isinstance(output, Tensor) or output.ndim < 2:
        raise MeasurementError(
            "This measurement needs a model that returns logits, [batch, ..., classes]."
        )
    return output


class OutputCurvature:
    """H, the Hessian of the negative log-likelihood in a chunk's output. Ignored targets get 0.

    It is kept in float64: in float32, p (1 - p) is lost once the model is sure of itself.
    """

    def __init__(self, output: Tensor, chunk: Chunk, likelihood: Likelihood) -> None:
        self._shape, self._device, self._start = output.shape, output.device, chunk.start
        self._p = output.detach().double().softmax(-1) if likelihood == "categorical" else None
        self._mask = None if chunk.mask is None else chunk.mask.to(output.device)[..., None]

    def times(self, vector: Tensor) -> Tensor:
        if self._p is not None:
            vector = self._centred(vector).mul_(self._p)
        return vector if self._mask is None else vector * self._mask

    def sample(self, number: int) -> Tensor:
        """A random vector with covariance H. A target's part of it is the same on any rank."""
        index = torch.arange(self._shape.numel(), device=self._device)
        index = index + self._start * self._shape[1:].numel() + (number << 44)
        for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85, 0x1B03738712FAD5C9):
            index = (index ^ (index >> 31) ^ 1) * multiplier
        return self.root_times((index < 0).view(self._shape).double() * 2 - 1)

    def factors(self, samples: int) -> Iterator[Tensor]:
        """Vectors whose outer products sum to H: exactly, if `samples` of them are enough."""
        if len(self._shape) == 2 and self._shape[1] <= samples:
            for row in torch.eye(self._shape[1], dtype=torch.float64, device=self._device):
                yield self.root_times(row.expand(self._shape))
        else:
            for number in range(samples):
                yield self.sample(number) / samples**0.5

    def root_times(self, vector: Tensor) -> Tensor:
        """`S v`, where `H = S S^T`."""
        if self._p is not None:
            vector = vector.to(torch.float64, copy=True).mul_(self._root_p)
            vector.addcmul_(self._p, vector.sum(-1, keepdim=True), value=-1)
        return vector if self._mask is None else vector * self._mask

    def root_transpose_times(self, vector: Tensor) -> Tensor:
        if self._p is not None:
            vector = self._centred(vector).mul_(self._root_p)
        return vector if self._mask is None else vector * self._mask

    @cached_property
    def _root_p(self) -> Tensor:
        assert self._p is not None
        return self._p.sqrt()

    def _centred(self, vector: Tensor) -> Tensor:
        """A float64 copy, less its mean under p."""
        assert self._p is not None
        vector = vector.to(torch.float64, copy=True)
        return vector.sub_((self._p[..., None, :] @ vector[..., None])[..., 0])
