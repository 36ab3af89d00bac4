"""Weights to start from: read from a run or a file, and checked against the model."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import RunError
from ..files import read_tensors
from .folder import RunFolder

EXPORTED = "model.safetensors"  # in the folder that `gaugelab export` writes


def start_from_(model: nn.Module, source: Path) -> None:
    """Give `model` the weights of a run, a checkpoint, a snapshot or a safetensors file."""
    weights = _read(source)
    if "network" in model._modules and not any(name.startswith("network.") for name in weights):
        model = model.get_submodule("network")
    check_weights(model, weights, source)
    model.load_state_dict(weights, strict=False)  # a file holds tied weights once


def check_weights(model: nn.Module, weights: Mapping[str, Tensor], source: Path) -> None:
    """Raise unless `weights` are exactly those that `model` has."""
    own = {n: x for n, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    shared = [name for name in own if name in weights]
    covered = {own[name] for name in shared}
    faults = [
        *(
            f"{name} is {list(weights[name].shape)} there and {list(own[name].shape)} here"
            for name in shared
            if not nn.parameter.is_lazy(own[name]) and weights[name].shape != own[name].shape
        ),
        *(f"they lack {name}" for name, tensor in own.items() if tensor not in covered),
        *(
            f"the model has no {name}"
            for name, value in weights.items()
            if name not in own and isinstance(value, Tensor)
        ),
    ]
    if faults:
        more = f", and {len(faults) - 1:,} more tensors differ" * (len(faults) > 1)
        raise RunError(f"The weights of {source} do not fit this model: {faults[0]}{more}.")


def _read(source: Path) -> dict[str, Tensor]:
    if source.is_dir():
        source = source / EXPORTED if (source / EXPORTED).exists() else RunFolder(source).checkpoint
    if not source.is_file():
        raise RunError(f"There are no weights at {source}.")
    if source.suffix != ".safetensors":
        return read_tensors(source)["state_dict"]
    try:
        return load_file(source)
    except SafetensorError as error:
        raise RunError(f"{source} is damaged, or is not a safetensors file.") from error
