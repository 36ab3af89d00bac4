"""The Fisher matrix `mean(J^T H J)` of a model, without ever forming it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...optim import Gauge, canonical_weights
from ...optim.isolation import isolated, unwrap
from ..errors import MeasurementError
from .lanczos import lanczos, quadrature
from .memory import check_memory
from .operators import Fisher, OutputFisher
from .probe import Likelihood, ProbeBatch, leaf_of

MAX_TOP_K = 500
WORKING_COPIES = 10  # of the weights, beside the Lanczos basis: the training state and the products
OUTPUT_COST = 2  # the outputs' side must be this much smaller: it visits each chunk twice a product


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
    with _fisher(model, probe, likelihood, gauges, vectors=10 + 3 * top_k) as (fisher, room):
        top = lanczos(fisher.times, fisher.template, top_k, tolerance, min(100 + 10 * top_k, room))
        samples = [fisher.sample_trace(number, top.basis) for number in range(trace_samples)]
    rest = torch.tensor(samples, dtype=torch.float64)
    zeros = (0, min(top_k, _size(model)) - len(top.eigenvalues))  # beyond the outputs' number
    values, residuals = F.pad(top.eigenvalues, zeros), F.pad(top.residuals, zeros)
    error = float(rest.std()) / trace_samples**0.5
    return Spectrum(values, residuals, top.trace + float(rest.mean()), error)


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
    with _fisher(model, probe, likelihood, gauges, vectors=steps) as (fisher, _):
        runs = [quadrature(fisher.times, fisher.template, steps, seed) for seed in range(vectors)]
    values, shares = (torch.cat(parts) for parts in zip(*runs, strict=True))
    if (seen := len(fisher.template) / _size(model)) == 1:
        return values, shares / vectors
    return F.pad(values, (0, 1)), F.pad(shares * seen / vectors, (0, 1), value=1 - seen)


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
) -> Iterator[tuple[Fisher, int]]:
    """The operator on its smaller side, and how many of its vectors would fit in memory."""
    model = unwrap(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    size, entry = _size(model), max(4, *(p.element_size() for p in trainable))
    working = WORKING_COPIES * entry * size
    check_memory(model, working, f"The {WORKING_COPIES} copies of the weights for this measurement")
    with isolated(model):
        batch = ProbeBatch(model, *probe)
        side = OutputFisher if OUTPUT_COST * batch.outputs < size else Fisher
        vector = entry * (batch.outputs if side is OutputFisher else size)
        what = f"The {vectors} Lanczos vectors of this measurement"
        room = (check_memory(model, working + vectors * vector, what).total - working) // vector
        canonical = canonical_weights(gauges)
        weights: dict[Tensor, Tensor] = {p: leaf_of(canonical.get(p, p)) for p in trainable}
        yield side(model, weights, batch, likelihood), room


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
