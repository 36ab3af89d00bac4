"""The Fisher matrix `mean(J^T H J)` of a model, without ever forming it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from ...optim import Gauge, canonical_weights
from ...optim.isolation import call, isolated, unwrap
from ..errors import MeasurementError
from .lanczos import lanczos, project_off

Likelihood = Literal["categorical", "gaussian"]
MAX_TOP_K = 500


@dataclass(frozen=True)
class Spectrum:
    """The top of a Fisher spectrum, and its sum.

    Attributes:
        eigenvalues: The largest ones, falling.
        residuals: An upper bound on the error of each.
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
    likelihood: Likelihood = "categorical",
    gauges: Sequence[Gauge] = (),
    tolerance: float = 1e-3,
    trace_samples: int = 16,
    distributed: bool = False,
) -> Spectrum:
    """The top eigenvalues and the trace of the true Fisher matrix, in eval mode.

    For cross-entropy this is the Gauss-Newton matrix, so it needs no labels. It costs one forward
    pass, two backward passes for each of about `3 * top_k` products, and one for each trace sample.
    The model, its gradients and the random state are left as they were.

    Example:
        >>> fisher_spectrum(model, tokens, top_k=5).eigenvalues

    Args:
        model: Returns logits over its last axis, or an object with `.logits`.
        inputs: The probe batch: one argument, a tuple of them, or a dict of keywords.
        top_k: How many eigenvalues, at most 500.
        likelihood: `gaussian` takes the output as the mean of a unit Gaussian.
        gauges: Measure at the canonical point of these gauges' orbit. The spectrum depends on the
            point, so this is the frame in which to compare optimizers.
        tolerance: The relative accuracy of each eigenvalue.
        trace_samples: Random vectors for the part of the trace outside the Lanczos basis.
        distributed: Share the batch out. Every rank must call with the same `inputs`.
    """
    check_settings(top_k, trace_samples, tolerance)
    model = unwrap(model)
    # Fused attention kernels have no second derivative.
    with isolated(model), sdpa_kernel(SDPBackend.MATH):
        fisher = _Fisher(model, inputs, canonical_weights(gauges), likelihood, distributed)
        krylov = lanczos(fisher.times, fisher.template, top_k, tolerance, 100 + 10 * top_k)
        outside = [
            project_off(g, krylov.basis).double().square().sum()
            for g in fisher.samples(trace_samples)
        ]
    rest = torch.stack(outside)
    error = float(rest.std()) / trace_samples**0.5
    return Spectrum(krylov.eigenvalues, krylov.residuals, krylov.trace + float(rest.mean()), error)


def check_settings(top_k: int, trace_samples: int, tolerance: float) -> None:
    if not 1 <= top_k <= MAX_TOP_K:
        raise MeasurementError(f"top_k must be from 1 to {MAX_TOP_K}, not {top_k}.")
    if trace_samples < 2:
        raise MeasurementError(f"trace_samples must be 2 or more, not {trace_samples}.")
    if not 0 < tolerance < 1:
        raise MeasurementError(f"tolerance must lie between 0 and 1, not {tolerance}.")


class _Fisher:
    """Products with the Fisher matrix, all through one retained forward graph."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        stand_ins: Mapping[Tensor, Tensor],
        likelihood: Likelihood,
        distributed: bool,
    ) -> None:
        total = len(next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)))
        rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        if total < self._ranks:
            raise MeasurementError(f"{self._ranks} devices cannot share a probe of {total}.")
        start, stop = total * rank // self._ranks, total * (rank + 1) // self._ranks
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        inputs = tree_map_only(Tensor, lambda x: x[start:stop] if x.ndim else x, inputs)

        weights = {p: stand_ins.get(p, p).detach().requires_grad_() for p in _trainable(model)}
        output = call(model, weights, inputs)
        self._output = (
            output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
        )
        if not isinstance(self._output, Tensor) or self._output.ndim < 2:
            raise MeasurementError(
                "The Fisher needs a model that returns logits, [batch, ..., classes]."
            )
        self._weights = list(weights.values())
        self._first = start * self._output[0].numel()
        self._count = total * self._output[0, ..., 0].numel()
        # In float32, p (1 - p) is lost once the model is sure of itself.
        self._p = (
            self._output.detach().double().softmax(-1) if likelihood == "categorical" else None
        )
        dtype = torch.promote_types(self._output.dtype, torch.float32)
        size = sum(weight.numel() for weight in self._weights)
        self.template = self._output.new_zeros((), dtype=dtype).expand(size)

    def times(self, vector: Tensor) -> Tensor:
        change = self._jacobian_times(vector).double()
        if self._p is not None:
            change = self._p * (change - (self._p * change).sum(-1, keepdim=True))
        return self._transpose_times(change / self._count)

    def samples(self, count: int) -> Iterator[Tensor]:
        """Random vectors whose covariance is the Fisher matrix."""
        index = self._first + torch.arange(self._output.numel(), device=self._output.device)
        for sample in range(count):
            noise = _signs(index * count + sample).view(self._output.shape)
            if self._p is not None:
                noise = self._p.sqrt() * noise
                noise = noise - self._p * noise.sum(-1, keepdim=True)
            yield self._transpose_times(noise / self._count**0.5)

    @cached_property
    def _jacobian_times(self) -> Callable[[Tensor], Tensor]:
        """`J v`, as the derivative of `J^T u` with respect to u."""
        cotangent = torch.zeros_like(self._output, requires_grad=True)
        grads = torch.autograd.grad(
            self._output, self._weights, cotangent, create_graph=True, allow_unused=True
        )
        sizes = [weight.numel() for weight in self._weights]
        used = [
            index for index, grad in enumerate(grads) if grad is not None and grad.requires_grad
        ]

        def product(vector: Tensor) -> Tensor:
            parts = vector.split(sizes)
            tangents = [parts[i].view(grads[i].shape).to(grads[i].dtype) for i in used]
            outputs = [grads[i] for i in used]
            return torch.autograd.grad(outputs, cotangent, tangents, retain_graph=True)[0]

        return product

    def _transpose_times(self, cotangent: Tensor) -> Tensor:
        grads = torch.autograd.grad(
            self._output,
            self._weights,
            cotangent.to(self._output.dtype),
            retain_graph=True,
            materialize_grads=True,
        )
        flat = torch.cat([grad.flatten() for grad in grads]).to(self.template.dtype)
        if self._ranks > 1:
            dist.all_reduce(flat)
        return flat


def _trainable(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _signs(index: Tensor) -> Tensor:
    """+1 or -1 from a hash of each index, so that a sample's noise is the same on any rank."""
    for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85, 0x1B03738712FAD5C9):
        index = (index ^ (index >> 31) ^ 1) * multiplier
    return (index < 0).double() * 2 - 1
