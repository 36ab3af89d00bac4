"""How far apart two models are: as functions, layer by layer, and along a line of weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...optim.isolation import isolated
from ..errors import MeasurementError
from .likelihoods import divergence
from .probe import Likelihood, output_of

FEWEST_SAMPLES = 4  # in a batch, for the unbiased estimate of HSIC


def output_differences(
    first: nn.Module, second: nn.Module, batches: Iterable[Any], likelihood: Likelihood
) -> dict[str, float]:
    """Means over targets: `kl`, which is KL(first || second), `reverse_kl`, and `agreement`.

    The last is the share of targets on which two classifiers predict one class.
    """
    sums, count = defaultdict[str, float](float), 0
    with isolated(first), isolated(second), torch.no_grad():
        for inputs in batches:
            a, b = (output_of(model, {}, inputs).double() for model in (first, second))
            if a.shape != b.shape:
                raise MeasurementError(
                    f"The models' outputs differ in shape: {tuple(a.shape)} and {tuple(b.shape)}."
                )
            sums["kl"] += float(divergence(a, b, likelihood).sum())
            sums["reverse_kl"] += float(divergence(b, a, likelihood).sum())
            if likelihood == "categorical":
                sums["agreement"] += float((a.argmax(-1) == b.argmax(-1)).sum())
            count += a.shape[:-1].numel()
    return {name: total / count for name, total in sums.items()}


def layer_similarities(
    models: Sequence[nn.Module], weights: Sequence[Mapping[Tensor, Tensor]], batches: Iterable[Any]
) -> dict[str, float]:
    """Linear CKA between the outputs of two models' layers of one name, in order of use.

    A layer is a module that holds a matrix, or one of a list of blocks. HSIC is estimated without
    bias in each batch, and summed (Nguyen et al., arXiv 2010.15327). CKA changes when a unit is
    rescaled, so give each model's `balanced_weights`.
    """
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, 2, dtype=torch.float64))
    with isolated(models[0]), isolated(models[1]), torch.no_grad():
        for inputs in batches:
            first, second = (_kernels(m, w, inputs) for m, w in zip(models, weights, strict=True))
            for name in (name for name in first if name in second):
                pair = torch.stack([first[name], second[name]]).flatten(1)
                sums[name] += (pair @ pair.T).cpu()
    return {
        name: float(hsic[0, 1] / hsic.diagonal().prod().sqrt())
        for name, hsic in sums.items()
        if hsic.diagonal().all()  # else the layer does not depend on the input
    }


def _kernels(model: nn.Module, weights: Mapping[Tensor, Tensor], inputs: Any) -> dict[str, Tensor]:
    """Each layer's Gram matrix over the samples, U-centred (Szekely and Rizzo)."""
    kernels: dict[str, Tensor] = {}

    def observer(name: str) -> Callable[..., None]:
        def hook(_: nn.Module, __: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if isinstance(output, Tensor) and output.ndim > 1 and len(output) >= FEWEST_SAMPLES:
                rows = (output - output[0]).flatten(1).double()
                kernels[name] = _u_centred(rows @ rows.T)

        return hook

    blocks = {b for m in model.modules() if isinstance(m, nn.ModuleList) for b in m}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if module in blocks or any(p.ndim > 1 for p in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(observer(name)))
        samples = len(output_of(model, weights, inputs))
    return {name: kernel for name, kernel in kernels.items() if name and len(kernel) == samples}


def _u_centred(gram: Tensor) -> Tensor:
    count, sums = len(gram), gram.fill_diagonal_(0).sum(0)
    centred = gram - (sums + sums[:, None]) / (count - 2) + sums.sum() / (count - 1) / (count - 2)
    return centred.fill_diagonal_(0)


def relative_distance(first: nn.Module, second: nn.Module) -> float:
    """The distance between their parameters, over the root mean square of their two norms."""
    pairs = list(zip(first.parameters(), second.parameters(), strict=True))
    with torch.no_grad():
        apart = sum(float(a.double().dist(b.double())) ** 2 for a, b in pairs)
        sizes = sum(float(p.double().norm()) ** 2 for pair in pairs for p in pair)
    return (2 * apart / sizes) ** 0.5 if apart else 0.0


def losses_on_line(
    first: nn.Module, second: nn.Module, loss: Callable[[nn.Module], float], points: int
) -> list[float]:
    """`loss` of a model at evenly spaced weights and buffers, from `first` to `second`."""
    ends = [{name: t.clone() for name, t in m.state_dict().items()} for m in (first, second)]
    losses = []
    with isolated(first), torch.no_grad():
        for share in torch.linspace(0, 1, points).tolist():
            first.load_state_dict(
                {
                    name: start.lerp(ends[1][name], share) if start.is_floating_point() else start
                    for name, start in ends[0].items()
                }
            )
            losses.append(loss(first))
    return losses


def barrier(losses: Sequence[float]) -> float:
    """The most by which a line's losses exceed the straight line between their two ends."""
    straight = torch.linspace(losses[0], losses[-1], len(losses), dtype=torch.float64)
    return float((straight.new_tensor(losses) - straight).max())
