"""Constructor arguments as plain data, so that checkpoints load with `weights_only=True`."""

import dataclasses
import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .errors import ModelError


def constructor_arguments(cls: type, hparams: Mapping[str, Any]) -> dict[str, Any]:
    """What `load_from_checkpoint` needs to rebuild a module, however it was built.

    LightningCLI also records links from the data that `cls` has no argument for; they are dropped.
    """
    known = {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}
    kept = {key: plain(value) for key, value in hparams.items() if key in known | {"_class_path"}}
    return kept | {"_instantiator": "lightning.pytorch.cli.instantiate_module"}


def plain(value: Any) -> Any:
    """`value` as LightningCLI would write it. What has no such form becomes `Unrecorded`."""
    try:
        return _plain(value)
    except _NoPlainForm:
        return _plain(Unrecorded)


class Unrecorded(Optimizer, LRScheduler):  # pyright: ignore[reportIncompatibleMethodOverride]
    """Stands in a checkpoint for an optimizer or a schedule that could not be written there."""

    def __init__(self, target: Any) -> None:
        raise ModelError(
            "This module's optimizer or schedule was a function, which its checkpoint cannot "
            "hold. Pass it again: load_from_checkpoint(path, optimizer=..., schedule=...)."
        )


class _NoPlainForm(Exception):
    pass


def _plain(value: Any) -> Any:
    if isinstance(value, type) and "<locals>" not in value.__qualname__:
        return {"class_path": f"{value.__module__}.{value.__qualname__}"}
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return _plain(value.func) | {"init_args": _plain(value.keywords)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(vars(value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    raise _NoPlainForm
