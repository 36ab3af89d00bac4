"""The Fisher matrix as an operator, on the side of the weights or on that of the outputs.

With `H = S S^T`, the Fisher is `B B^T` for `B = J^T S / sqrt(targets)`. `B^T B` has the same
non-zero eigenvalues, and its vectors have the size of the outputs.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import torch
from torch import Tensor, nn

from .jacobian import Jacobian
from .krylov import norm, project_off_
from .probe import Chunk, Likelihood, ProbeBatch, output_of
from .row_spaces import in_row_spaces


class Fisher:
    """`B B^T`, summed over chunks and ranks.

    Attributes:
        template: Has the size, the precision and the device of a vector.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: dict[Tensor, Tensor],
        batch: ProbeBatch,
        likelihood: Likelihood,
    ) -> None:
        self._model, self._weights, self._batch = model, weights, batch
        self._likelihood: Likelihood = likelihood
        self._kept = self._linearise(batch.chunks[0]) if len(batch.chunks) == 1 else None
        first = next(iter(weights))
        zero = first.new_zeros((), dtype=torch.promote_types(first.dtype, torch.float32))
        self.template = zero.expand(self._dimension())

    def _dimension(self) -> int:
        return sum(weight.numel() for weight in self._weights)

    def times(self, vector: Tensor) -> Tensor:
        tangents, targets = self._unflatten(vector), self._batch.targets
        return self._pull_back(lambda j: j.curvature.times(j.times(tangents)) / targets)

    def sample_trace(self, number: int, basis: list[Tensor]) -> float:
        """A random estimate of the trace outside `basis`."""
        sample = self._pull_back(lambda j: j.curvature.sample(number))
        return project_off_(sample, basis)[1] ** 2 / self._batch.targets

    def _linearise(self, chunk: Chunk) -> Jacobian:
        output = output_of(self._model, self._weights, chunk.inputs)
        return Jacobian(output, [*self._weights.values()], chunk, self._likelihood)

    def _jacobians(self) -> Iterator[Jacobian]:
        return iter([self._kept]) if self._kept else map(self._linearise, self._batch.chunks)

    def _pull_back(self, cotangent: Callable[[Jacobian], Tensor]) -> Tensor:
        def part(jacobian: Jacobian) -> Tensor:
            grads = jacobian.transpose_times(cotangent(jacobian))
            return torch.cat([grad.flatten() for grad in grads]).to(self.template.dtype)

        return self._batch.total_(reduce(Tensor.add_, map(part, self._jacobians())))

    def _unflatten(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([weight.numel() for weight in self._weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self._weights, strict=True)]


class OutputFisher(Fisher):
    """`B^T B`. Every rank holds whole vectors, and computes the entries of its own samples."""

    def _dimension(self) -> int:
        return self._batch.outputs

    def times(self, vector: Tensor) -> Tensor:
        tangents, product = self._to_weights(vector), torch.zeros_like(vector)
        for jacobian in self._jacobians():
            entries = jacobian.curvature.root_transpose_times(jacobian.times(tangents))
            self._entries(product, jacobian).copy_(entries)
        return self._batch.total_(product).div_(self._batch.targets)

    def sample_trace(self, number: int, basis: list[Tensor]) -> float:
        rng = torch.Generator().manual_seed(number)
        signs = torch.randint(2, self.template.shape, generator=rng).to(self.template) * 2 - 1
        project_off_(signs, basis)
        return sum(norm(g.flatten()) ** 2 for g in self._to_weights(signs)) / self._batch.targets

    @property
    def _is_whole(self) -> bool:
        """Whether one graph holds the whole batch, so that no gradients are added up."""
        return len(self._batch.chunks) == self._batch.ranks == 1

    def _linearise(self, chunk: Chunk) -> Jacobian:
        if not self._is_whole:
            return super()._linearise(chunk)
        forward = partial(output_of, self._model, self._weights, chunk.inputs)
        return Jacobian(*in_row_spaces(forward, self._weights.values()), chunk, self._likelihood)

    def _to_weights(self, vector: Tensor) -> list[Tensor]:
        def cotangent(jacobian: Jacobian) -> Tensor:
            return jacobian.curvature.root_times(self._entries(vector, jacobian))

        if self._kept and self._is_whole:
            return self._kept.transpose_times(cotangent(self._kept))
        return self._unflatten(self._pull_back(cotangent))

    def _entries(self, vector: Tensor, jacobian: Jacobian) -> Tensor:
        return vector.view(-1, *self._batch.shape)[jacobian.chunk.start : jacobian.chunk.stop]
