"""Each linear layer's Fisher factor, activations and weights, in float64 and without damping."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...optim import Gauge, canonical_weights
from ...optim.isolation import Precision, isolated, unwrap
from ..errors import MeasurementWarning
from .probe import Chunk, Likelihood, OutputCurvature, ProbeBatch, output_of
from .second_moment import SecondMoment, falling_eigenvalues

MAX_WIDTH = 4096  # a wider layer, such as a head over a vocabulary, is left out
NOT_LINEAR = "not used as a linear layer"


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


class ModelSpectra(dict[str, LayerSpectra]):
    """The measured layers by name. `left_out` says why each other module with a matrix is not."""

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self.left_out: dict[str, str] = {}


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
) -> ModelSpectra:
    """The spectra of every `nn.Linear` (or Hugging Face `Conv1D`) that the model calls, by name.

    It costs `samples` backward passes. G is exact if a sample has no more outputs than that, and
    otherwise sampled from the model's own likelihood. The other arguments are those of
    `fisher_spectrum`.

    A linear layer that cannot be measured, such as an idle expert, is named in a warning.
    """
    model, found = unwrap(model), ModelSpectra()
    with isolated(model):
        layers, found.left_out = _linear_layers(model)
        canonical = canonical_weights(gauges)
        weights: dict[Tensor, Tensor] = {
            p: canonical.get(p, p).detach().double() for p in model.parameters()
        }
        with ExitStack() as hooks:  # a hooked network may keep more for its backward pass
            for layer in layers.values():
                hooks.enter_context(layer.module.register_forward_hook(lambda *_: None))
            batch = ProbeBatch(model, inputs, mask, chunk_size, distributed)
        for chunk in batch.chunks:
            _accumulate(model, weights, [*layers.values()], chunk, likelihood, samples)
        results = {name: layer.spectra(batch) for name, layer in layers.items()}
    found.update({name: r for name, r in results.items() if isinstance(r, LayerSpectra)})
    if failed := {name: reason for name, reason in results.items() if isinstance(reason, str)}:
        found.left_out |= failed
        warnings.warn(describe_left_out(failed), MeasurementWarning, stacklevel=2)
    return found


def describe_left_out(reasons: dict[str, str]) -> str:
    """A sentence that names the first few modules left out for each reason."""
    parts = []
    for reason in dict.fromkeys(reasons.values()):
        names = [name or "the model itself" for name in reasons if reasons[name] == reason]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        parts.append(f"{', '.join(names[:3])}{more} ({reason})")
    return f"The layer spectra leave out {'; '.join(parts)}."


def live(spectrum: Tensor) -> int:
    """How many eigenvalues are not structural zeros, such as the logit shift's."""
    return int((spectrum > 1e-12 * spectrum[0]).sum())


def _linear_layers(model: nn.Module) -> tuple[dict[str, "_Moments"], dict[str, str]]:
    """The layers to measure, and why each other module with a matrix is not among them."""
    layers, left_out = {}, {}
    device = next(model.parameters()).device
    # torch's attention uses the weight of its `out_proj`, and never calls that layer.
    bypassed = {m.out_proj for m in model.modules() if type(m) is nn.MultiheadAttention}
    for name, module in model.named_modules():
        sizes = None if module in bypassed else _sizes(module)
        if sizes is not None and max(sizes) <= MAX_WIDTH:
            layers[name] = _Moments(module, *sizes, device)
        elif sizes is not None:
            left_out[name] = f"wider than {MAX_WIDTH:,}"
        elif any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            owner = f".{name}".partition(".parametrizations.")[0][1:]
            if owner not in layers:
                left_out.setdefault(owner, NOT_LINEAR)
    return layers, left_out


def _sizes(module: Any) -> tuple[int, int] | None:
    """The widths of a linear layer's input and output."""
    if isinstance(module, nn.Linear):
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim == 2 and weight.is_floating_point():
            return weight.shape[1], weight.shape[0]
        return module.in_features, module.out_features
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):
        return module.weight.shape[0], module.nf
    return None


def _accumulate(
    model: nn.Module,
    weights: dict[Tensor, Tensor],
    layers: Sequence["_Moments"],
    chunk: Chunk,
    likelihood: Likelihood,
    samples: int,
) -> None:
    """Add one chunk's inputs and gradients to each layer's moments."""
    taps: list[tuple[_Moments, Tensor]] = []  # zeros added to outputs, whose gradient is delta

    def observer(layer: _Moments) -> Any:
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
            if not layer.add_inputs([*args, *kwargs.values(), None][0], output, chunk.mask):
                return None
            taps.append((layer, torch.zeros_like(output, requires_grad=True)))
            return output + taps[-1][1]

        return hook

    with ExitStack() as hooks, Precision(torch.float64, fallback=torch.float32):
        for layer in layers:
            hook = observer(layer)
            hooks.enter_context(layer.module.register_forward_hook(hook, with_kwargs=True))
        output = output_of(model, weights, chunk.inputs)
    if not taps or not output.requires_grad:
        return
    leaves = [tap for _, tap in taps]
    for factor in OutputCurvature(output, chunk, likelihood).factors(samples):
        deltas = torch.autograd.grad(output, leaves, factor, retain_graph=True, allow_unused=True)
        for (layer, _), delta in zip(taps, deltas, strict=True):
            if delta is not None:
                layer.add_gradients(delta)


class _Moments:
    """One layer's second moments so far. Every rank has them, whether it calls the layer or not."""

    def __init__(self, module: nn.Module, fan_in: int, fan_out: int, device: torch.device) -> None:
        self.module, self._fan_in, self._fan_out, self._device = module, fan_in, fan_out, device
        self._inputs, self._gradients = SecondMoment(fan_in, device), SecondMoment(fan_out, device)
        self._weight: Tensor | None = None
        self._irregular = self._differentiated = False

    def add_inputs(self, rows: Any, output: Any, mask: Tensor | None) -> bool:
        """Take in one call of the layer, unless it is not that of a linear map."""
        # Read during the call: a pruned or parametrized weight is computed from the stand-ins.
        weight = getattr(self.module, "weight", None) if self._weight is None else self._weight
        if not (
            isinstance(weight, Tensor)
            and all(isinstance(x, Tensor) and x.is_floating_point() for x in (weight, rows, output))
            and all(x.layout == torch.strided and not x.is_nested for x in (weight, rows, output))
            and sorted(weight.shape) == sorted([self._fan_in, self._fan_out])
            and rows.shape[-1:] == (self._fan_in,)
            and output.shape == (*rows.shape[:-1], self._fan_out)
        ):
            self._irregular = True
            return False
        self._weight, rows = weight.detach(), rows.detach()
        if mask is not None and mask.shape == rows.shape[:-1]:
            rows = rows[mask.to(rows.device)]
        self._inputs.add(rows)
        return torch.is_grad_enabled()

    def add_gradients(self, delta: Tensor) -> None:
        self._gradients.add(delta)
        self._differentiated = True

    def spectra(self, batch: ProbeBatch) -> LayerSpectra | str:
        """The spectra over all ranks, or why there are none."""
        flags = [self._irregular, self._differentiated, self._weight is not None]
        flags = torch.tensor(flags, dtype=torch.float64, device=self._device)
        irregular, differentiated, ranks = batch.total_(flags).tolist()
        for moment in (self._inputs, self._gradients):
            moment.add_other_ranks(batch)
        if irregular:
            return "its weight, input or output is not a linear layer's"
        if not (count := self._inputs.count):
            return "not called on any row of the probe"
        if not differentiated:
            return "no gradient reaches it"
        gram = flags.new_zeros(2 * [min(self._fan_in, self._fan_out)])
        if (weight := self._weight) is not None:
            tall = weight if len(weight) >= weight.shape[1] else weight.T
            gram += (tall.T @ tall).to(gram)
        weights = falling_eigenvalues(batch.total_(gram) / ranks)
        fisher = self._gradients.eigenvalues(centred=False)
        # Centred, so that a LayerNorm's lost direction is a structural zero whatever its bias.
        activations = self._inputs.eigenvalues(centred=True)
        if fisher is None or activations is None or weights is None:
            return "its values are not finite"
        return LayerSpectra(fisher / count, activations / count, weights)
