"""The Fisher matrix `mean(J^T H J)` of a model, without ever forming it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor, nn

from ...optim import Gauge, canonical_weights
from ...optim.isolation import isolated, unwrap
from ..errors import MeasurementError
from .krylov import project_off_
from .lanczos import lanczos, quadrature
from .probe import Chunk, Likelihood, OutputCurvature, ProbeBatch, check_memory, leaf_of, output_of

MAX_TOP_K = 500
WORKING_COPIES = 10  # of the weights, beside the Lanczos basis: the training state and the products


@dataclass(frozen=True)
class Spectrum:
    """The top of a Fisher spectrum, and its sum.

    Attributes:
        eigenvalues: The largest ones, falling, each as often as it is repeated.
        residuals: An upper bound on the error of each; infinite if none could be established.
        trace: Exact within the Lanczos basis, and sampled outside it.
        trace_error: The standard error of that sample.
    """

    eigenvalues: Tensor
    residuals: Tensor
    trace: float
    trace_error: float


def fisher_spectrum(
    model: nn.Module,
    inputs: Any,
    *,
    top_k: int = 10,
    tolerance: float = 1e-3,
    trace_samples: int = 16,
    likelihood: Likelihood = "categorical",
    gauges: Sequence[Gauge] = (),
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    distributed: bool = False,
) -> Spectrum:
    """The top eigenvalues and the trace of the true Fisher matrix, in eval mode.

    For cross-entropy this is the Gauss-Newton matrix, so it needs no labels. It costs two backward
    passes for each of about `10 + 3 * top_k` products, and one for each trace sample. The model,
    its gradients and the random state are left as they were.

    Example:
        >>> fisher_spectrum(model, tokens, top_k=5).eigenvalues

    Args:
        model: Returns logits over its last axis, or an object with `.logits`.
        inputs: The probe batch: one argument, a tuple of them, or a dict of keywords.
        top_k: How many eigenvalues, at most 500.
        tolerance: The relative accuracy of each eigenvalue.
        trace_samples: Random vectors for the part of the trace outside the Lanczos basis.
        likelihood: `gaussian` takes the output as the mean of a unit Gaussian.
        gauges: Measure at the canonical point of these gauges' orbit. The spectrum depends on the
            point, so this is the frame in which to compare optimizers.
        mask: False where a target is ignored; shaped like the output without its last axis. If
            `inputs` has `labels`, the default is the positions that the model's loss counts.
        chunk_size: Samples at a time; by default what fills a sixteenth of the device. A single
            chunk keeps its forward graph for every product, and several recompute theirs.
        distributed: Share the batch out. Every rank must call with the same `inputs`.
    """
    check_settings(top_k, trace_samples, tolerance)
    probe = (inputs, mask, chunk_size, distributed)
    with _fisher(model, probe, likelihood, gauges, vectors=10 + 3 * top_k) as fisher:
        vectors = min(100 + 10 * top_k, fisher.room)
        top = lanczos(fisher.times, fisher.template, top_k, tolerance, vectors)
        samples = (fisher.sample(number) for number in range(trace_samples))
        rest = torch.tensor(
            [project_off_(g, top.basis)[1] ** 2 for g in samples], dtype=torch.float64
        )
    error = float(rest.std()) / trace_samples**0.5
    return Spectrum(top.eigenvalues, top.residuals, top.trace + float(rest.mean()), error)


def fisher_density(
    model: nn.Module,
    inputs: Any,
    *,
    steps: int = 32,
    vectors: int = 2,
    likelihood: Likelihood = "categorical",
    gauges: Sequence[Gauge] = (),
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    distributed: bool = False,
) -> tuple[Tensor, Tensor]:
    """The distribution of all eigenvalues by stochastic Lanczos quadrature: values and shares.

    It costs `steps * vectors` products. The other arguments are those of `fisher_spectrum`.
    """
    probe = (inputs, mask, chunk_size, distributed)
    with _fisher(model, probe, likelihood, gauges, vectors=steps) as fisher:
        runs = [quadrature(fisher.times, fisher.template, steps, seed) for seed in range(vectors)]
    values, shares = (torch.cat(parts) for parts in zip(*runs, strict=True))
    return values, shares / vectors


def check_settings(top_k: int, trace_samples: int, tolerance: float) -> None:
    if not 1 <= top_k <= MAX_TOP_K:
        raise MeasurementError(f"top_k must be from 1 to {MAX_TOP_K}, not {top_k}.")
    if trace_samples < 2:
        raise MeasurementError(f"trace_samples must be 2 or more, not {trace_samples}.")
    if not 0 < tolerance < 1:
        raise MeasurementError(f"tolerance must lie between 0 and 1, not {tolerance}.")


@contextmanager
def _fisher(
    model: nn.Module,
    probe: tuple[Any, ...],
    likelihood: Likelihood,
    gauges: Sequence[Gauge],
    vectors: int,
) -> Iterator["_Fisher"]:
    model = unwrap(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    size = sum(max(4, p.element_size()) * p.numel() for p in trainable)
    what = f"The {vectors} Lanczos vectors of this measurement"
    room = check_memory(model, (vectors + WORKING_COPIES) * size, what) // size - WORKING_COPIES
    with isolated(model):
        canonical = canonical_weights(gauges)
        weights = {p: leaf_of(canonical.get(p, p)) for p in trainable}
        yield _Fisher(model, weights, ProbeBatch(model, *probe), likelihood, room)  # pyright: ignore[reportArgumentType]


class _Fisher:
    """Products with the Fisher matrix, summed over chunks and ranks. `room` vectors would fit."""

    def __init__(
        self,
        model: nn.Module,
        weights: dict[Tensor, Tensor],
        batch: ProbeBatch,
        likelihood: Likelihood,
        room: int,
    ) -> None:
        self._batch, self.room = batch, room
        self._linearise = lambda chunk: _Jacobian(model, weights, chunk, likelihood)
        self._kept = self._linearise(batch.chunks[0]) if len(batch.chunks) == 1 else None
        first = next(iter(weights))
        zero = first.new_zeros((), dtype=torch.promote_types(first.dtype, torch.float32))
        self.template = zero.expand(sum(weight.numel() for weight in weights))

    def times(self, vector: Tensor) -> Tensor:
        return self._pull_back(lambda j: j.curvature.times(j.times(vector)) / self._batch.targets)

    def sample(self, number: int) -> Tensor:
        """A random vector whose covariance is the Fisher matrix."""
        return self._pull_back(lambda j: j.curvature.sample(number) / self._batch.targets**0.5)

    def _pull_back(self, cotangent: Callable[["_Jacobian"], Tensor]) -> Tensor:
        def part(chunk: Chunk) -> Tensor:
            jacobian = self._kept or self._linearise(chunk)
            return jacobian.transpose_times(cotangent(jacobian)).to(self.template.dtype)

        return self._batch.total_(reduce(Tensor.add_, map(part, self._batch.chunks)))


class _Jacobian:
    """One chunk's Jacobian, as a retained forward graph."""

    def __init__(
        self, model: nn.Module, weights: dict[Tensor, Tensor], chunk: Chunk, likelihood: Likelihood
    ) -> None:
        self._output, self._weights = output_of(model, weights, chunk.inputs), [*weights.values()]
        if not self._output.requires_grad:
            raise MeasurementError(
                "No gradient reaches a trainable parameter from the model's output. "
                "Does its `forward` run under `torch.no_grad`?"
            )
        self.curvature = OutputCurvature(self._output, chunk, likelihood)

    def times(self, vector: Tensor) -> Tensor:
        """`J v`, as the derivative of `J^T u` with respect to u."""
        cotangent, grads = self._transposed
        parts = vector.split([weight.numel() for weight in self._weights])
        tangents = [parts[i].view(grad.shape).to(grad.dtype) for i, grad in grads.items()]
        return torch.autograd.grad([*grads.values()], cotangent, tangents, retain_graph=True)[0]

    def transpose_times(self, cotangent: Tensor) -> Tensor:
        cotangent = cotangent.to(self._output.dtype)
        grads = torch.autograd.grad(
            self._output, self._weights, cotangent, retain_graph=True, materialize_grads=True
        )
        return torch.cat([grad.to_dense().flatten() for grad in grads])

    @cached_property
    def _transposed(self) -> tuple[Tensor, dict[int, Tensor]]:
        cotangent = torch.zeros_like(self._output, requires_grad=True)
        grads = torch.autograd.grad(
            self._output, self._weights, cotangent, create_graph=True, allow_unused=True
        )
        return cotangent, {i: g for i, g in enumerate(grads) if g is not None and g.requires_grad}
