"""Products with a model's Jacobian, from one retained forward graph."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..errors import MeasurementError
from .onednn import fast_products
from .probe import Chunk, Likelihood, OutputCurvature


class Jacobian:
    """Of a chunk's `output` with respect to `leaves`.

    Attributes:
        chunk: Its samples.
        curvature: The Hessian of the likelihood in that output.
    """

    def __init__(
        self, output: Tensor, leaves: Sequence[Tensor], chunk: Chunk, likelihood: Likelihood
    ) -> None:
        self._output, self._leaves = output, leaves
        if not self._output.requires_grad:
            raise MeasurementError(
                "No gradient reaches a trainable parameter from the model's output. "
                "Does its `forward` run under `torch.no_grad`?"
            )
        self.chunk, self.curvature = chunk, OutputCurvature(self._output, chunk, likelihood)
        self._work = self._output.shape[:-1].numel() * sum(leaf.numel() for leaf in self._leaves)

    def times(self, tangents: Sequence[Tensor]) -> Tensor:
        """`J v`, as the derivative of `J^T u` with respect to u."""
        cotangent, edges = self._transposed
        tangents = [tangents[index].to(self._leaves[index].dtype) for index in edges]
        with fast_products(cotangent, self._work):
            return torch.autograd.grad([*edges.values()], cotangent, tangents, retain_graph=True)[0]

    def transpose_times(self, cotangent: Tensor) -> list[Tensor]:
        cotangent = cotangent.to(self._output.dtype)
        with fast_products(cotangent, self._work):
            grads = torch.autograd.grad(
                self._output, self._leaves, cotangent, retain_graph=True, materialize_grads=True
            )
        return [grad.to_dense() for grad in grads]

    @cached_property
    def _transposed(self) -> tuple[Tensor, dict[int, GradientEdge]]:
        """The graph of `J^T u`, without its values, which are as large as the model."""
        cotangent = torch.zeros_like(self._output, requires_grad=True)
        grads = torch.autograd.grad(
            self._output, self._leaves, cotangent, create_graph=True, allow_unused=True
        )
        used = (
            (i, grad) for i, grad in enumerate(grads) if grad is not None and grad.requires_grad
        )
        return cotangent, {index: get_gradient_edge(grad) for index, grad in used}
