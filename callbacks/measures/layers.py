"""Each linear layer's Fisher factor, activations and weights, in float64 and without damping."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...optim import Gauge, canonical_weights
from ...optim.isolation import Precision, isolated, unwrap
from .probe import Likelihood, OutputCurvature, ProbeBatch, output_of

MAX_WIDTH = 4096  # a wider layer, such as a head over a vocabulary, is left out


@dataclass(frozen=True)
class LayerSpectra:
    """Three spectra of one layer, each falling, and each with its structural zeros still in it.

    Attributes:
        fisher: Eigenvalues of `G = mean(delta delta^T)`, for the gradient delta at its output.
        activations: Eigenvalues of its input's covariance: squared singular values, per row.
        weights: Eigenvalues of its weight's Gram matrix: squared singular values.
    """

    fisher: Tensor
    activations: Tensor
    weights: Tensor


def layer_spectra(
    model: nn.Module,
    inputs: Any,
    *,
    samples: int = 8,
    likelihood: Likelihood = "categorical",
    gauges: Sequence[Gauge] = (),
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    distributed: bool = False,
) -> dict[str, LayerSpectra]:
    """The spectra of every `nn.Linear` (or Hugging Face `Conv1D`) that the model calls, by name.

    It costs `samples` backward passes. G is exact if a sample has no more outputs than that, and
    otherwise sampled from the model's own likelihood. The other arguments are those of
    `fisher_spectrum`.
    """
    model = unwrap(model)
    layers = {
        name: _Sums(module)
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and max(module.get_parameter("weight").shape) <= MAX_WIDTH
    }
    with isolated(model):
        canonical = canonical_weights(gauges)
        weights: dict[Tensor, Tensor] = {
            p: canonical.get(p, p).detach().double() for p in model.parameters()
        }
        batch = ProbeBatch(model, inputs, mask, chunk_size, distributed)
        for chunk in batch.chunks:
            taps: list[tuple[_Sums, Tensor]] = []
            with ExitStack() as hooks, Precision(torch.float64):
                for sums in layers.values():
                    observe = partial(sums.observe, taps, chunk.mask)
                    hooks.enter_context(sums.module.register_forward_hook(observe))
                output = output_of(model, weights, chunk.inputs)
            for factor in OutputCurvature(output, chunk, likelihood).factors(samples * bool(taps)):
                leaves = [tap for _, tap in taps]
                deltas = torch.autograd.grad(
                    output, leaves, factor, retain_graph=True, materialize_grads=True
                )
                for (sums, _), delta in zip(taps, deltas, strict=True):
                    sums.gradients = sums.gradients + _gram(delta)
    return {name: sums.spectra(batch, weights) for name, sums in layers.items() if sums.inputs.ndim}


def live(spectrum: Tensor) -> int:
    """How many eigenvalues are not structural zeros, such as the logit shift's."""
    return int((spectrum > 1e-12 * spectrum[0]).sum())


class _Sums:
    """One layer's second moments so far."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inputs = self.gradients = torch.zeros((), dtype=torch.float64)

    def observe(
        self,
        taps: list[tuple["_Sums", Tensor]],
        mask: Tensor | None,
        module: nn.Module,
        args: tuple[Tensor, ...],
        output: Tensor,
    ) -> Tensor:
        """Adds a zero leaf to the output, whose gradient is then delta."""
        rows = args[0].detach()
        if mask is not None and mask.shape == rows.shape[:-1]:
            rows = rows[mask.to(rows.device)]
        self.inputs = self.inputs + _gram(F.pad(rows, (0, 1), value=1))  # with sums and the count
        taps.append((self, torch.zeros_like(output, requires_grad=True)))
        return output + taps[-1][1]

    def spectra(self, batch: ProbeBatch, weights: dict[Tensor, Tensor]) -> LayerSpectra:
        moments, gradients = batch.total_(self.inputs), batch.total_(self.gradients)
        count = moments[-1, -1]
        mean = moments[-1, :-1] / count
        # Centred, so that a LayerNorm's lost direction is a structural zero whatever its bias.
        covariance = moments[:-1, :-1] / count - mean.outer(mean)
        weight = weights[self.module.get_parameter("weight")]
        gram = _gram(weight if len(weight) >= weight.shape[1] else weight.T)
        matrices = (gradients / count, covariance, gram)
        return LayerSpectra(
            *(torch.linalg.eigvalsh(m).flip(0).clamp_min(0).cpu() for m in matrices)
        )


def _gram(rows: Tensor) -> Tensor:
    rows = rows.reshape(-1, rows.shape[-1])
    return rows.T @ rows
