"""Try any change of the weights, and not only a gauge's, at generic weights."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..isolation import Precision, isolated, standard_modes
from .generic import AGREEMENT, agree
from .gradient import best_generic_model, random_gradient

Weights = dict[Tensor, Tensor]  # a value for each parameter, and perhaps for some buffers
Candidate = TypeVar("Candidate")


class Trial:
    """Runs a model in eval mode at random weights, in float64 if it can.

    Attributes:
        generic: What runs the model.
        layers: Its trainable layers, in order of use.
        weights: The random weights, and the buffers that stand beside a parameter of their shape,
            as BatchNorm's statistics do.
        companions: For each such buffer, that parameter.
    """

    def __init__(self, model: nn.Module, example_input: Any, logits: bool) -> None:
        with standard_modes(model):
            self.generic, gradient = best_generic_model(model, example_input, logits, torch.float64)
            if not self.generic.runs():
                self.generic, gradient = best_generic_model(
                    model, example_input, logits, torch.float32
                )
        self.layers, dtype = gradient.layers, self.generic.dtype
        self.companions: dict[Tensor, Tensor] = {
            buffer: parameter
            for module in self.generic.model.modules()
            for buffer in module.buffers(recurse=False)
            for parameter in module.parameters(recurse=False)
            if buffer.is_floating_point() and buffer.ndim == 1 and buffer.shape == parameter.shape
        }
        self.weights = dict(self.generic.draw(dtype)) | {b: b.to(dtype) for b in self.companions}
        self.tolerance = AGREEMENT[dtype]

    def copy_of_weights(self) -> Weights:
        return {tensor: value.clone() for tensor, value in self.weights.items()}

    def same_function(self, moved: Weights) -> bool:
        """Whether `moved` gives the output that `weights` does."""
        return agree(self.generic.run(moved), self._expected, self.tolerance)

    @cached_property
    def _expected(self) -> list[Tensor]:
        return self.generic.run(self.weights)

    def confirmed(
        self, candidates: Sequence[Candidate], move_: Callable[[Candidate, Weights], object]
    ) -> list[Candidate]:
        """The candidates whose moves leave the output alone. They are tried together first."""

        def hold(some: Sequence[Candidate]) -> bool:
            moved = self.copy_of_weights()
            for candidate in some:
                move_(candidate, moved)
            return self.same_function(moved)

        if not candidates or hold(candidates):
            return list(candidates)
        return [candidate for candidate in candidates if hold([candidate])]

    def gradient(self, weights: Weights) -> Weights:
        """Of a fixed random function of the output, for each parameter that affects it."""
        model = self.generic.model
        leaves = {
            p: weights[p].detach().requires_grad_() for p in self.generic.names if p in weights
        }
        with isolated(model):
            with Precision(self.generic.dtype):
                outputs = self.generic.outputs(weights | leaves)
            return random_gradient(outputs, leaves)
