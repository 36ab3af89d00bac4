"""A probe batch, shared among ranks and cut into chunks, and the likelihood of a model's output."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...optim.isolation import call
from ..errors import MeasurementError

Likelihood = Literal["categorical", "gaussian"]
CHUNK_OUTPUTS = 2**24  # output numbers in a chunk, unless one sample has more


@dataclass(frozen=True)
class Chunk:
    """Some samples of a probe: their inputs, which targets count, and the first one's number."""

    inputs: Any
    mask: Tensor | None
    start: int


class ProbeBatch:
    """This rank's share of a batch. Sums over it do not depend on ranks or chunks.

    Attributes:
        chunks: This rank's samples.
        targets: How many targets count, over all ranks.
        shape: The shape of one sample's output.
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
        rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        if total < self._ranks:
            raise MeasurementError(f"{self._ranks} devices cannot share a probe of {total}.")

        def rows(start: int, stop: int) -> Any:
            return tree_map_only(Tensor, lambda x: x[start:stop] if x.ndim else x, inputs)

        with torch.no_grad():
            self.shape = output_of(model, {}, rows(0, 1)).shape[1:]
        if mask is not None and mask.shape != (total, *self.shape[:-1]):
            raise MeasurementError(
                f"The mask has shape {tuple(mask.shape)}, but the targets {(total, *self.shape[:-1])}."
            )
        self.targets = total * self.shape[:-1].numel() if mask is None else int(mask.sum())
        if not self.targets:
            raise MeasurementError("Every target of the probe batch is ignored.")
        size = chunk_size or max(1, CHUNK_OUTPUTS // self.shape.numel())
        first, last = total * rank // self._ranks, total * (rank + 1) // self._ranks
        spans = [(start, min(last, start + size)) for start in range(first, last, size)]
        self.chunks = [Chunk(rows(a, b), None if mask is None else mask[a:b], a) for a, b in spans]

    def total_(self, local: Tensor) -> Tensor:
        """`local`, summed over the ranks."""
        if self._ranks > 1:
            dist.all_reduce(local)
        return local


def output_of(model: nn.Module, stand_ins: Mapping[Tensor, Tensor], inputs: Any) -> Tensor:
    output = call(model, stand_ins, inputs)
    output = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    )
    if not isinstance(output, Tensor) or output.ndim < 2:
        raise MeasurementError(
            "The Fisher needs a model that returns logits, [batch, ..., classes]."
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
        vector = vector.double()
        if self._p is not None:
            vector = self._p * (vector - (self._p * vector).sum(-1, keepdim=True))
        return vector if self._mask is None else vector * self._mask

    def sample(self, number: int) -> Tensor:
        """A random vector with covariance H. A target's part of it is the same on any rank."""
        index = torch.arange(self._shape.numel(), device=self._device)
        index = index + self._start * self._shape[1:].numel() + (number << 44)
        for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85, 0x1B03738712FAD5C9):
            index = (index ^ (index >> 31) ^ 1) * multiplier
        return self._root_times((index < 0).view(self._shape).double() * 2 - 1)

    def factors(self, samples: int) -> Iterator[Tensor]:
        """Vectors whose outer products sum to H: exactly, if `samples` of them are enough."""
        if len(self._shape) == 2 and self._shape[1] <= samples:
            for row in torch.eye(self._shape[1], dtype=torch.float64, device=self._device):
                yield self._root_times(row.expand(self._shape))
        else:
            for number in range(samples):
                yield self.sample(number) / samples**0.5

    def _root_times(self, vector: Tensor) -> Tensor:
        if self._p is not None:
            vector = self._p.sqrt() * vector
            vector = vector - self._p * vector.sum(-1, keepdim=True)
        return vector if self._mask is None else vector * self._mask
