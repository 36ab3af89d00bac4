"""Constructor arguments as plain data, so that checkpoints load with `weights_only=True`."""

import dataclasses
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any


def constructor_arguments(cls: type, hparams: Mapping[str, Any]) -> dict[str, Any]:
    """What `load_from_checkpoint` needs to rebuild a module, however it was built.

    LightningCLI also records links from the data that `cls` has no argument for; they are dropped.
    """
    known = {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}
    kept = {key: plain(value) for key, value in hparams.items() if key in known | {"_class_path"}}
    return kept | {"_instantiator": "lightning.pytorch.cli.instantiate_module"}


def plain(value: Any) -> Any:
    """`value` as LightningCLI would write it. What has no such form, like a lambda, is None."""
    if isinstance(value, type):
        return {"class_path": f"{value.__module__}.{value.__qualname__}"}
    if isinstance(value, partial) and isinstance(value.func, type):
        return plain(value.func) | {"init_args": plain(value.keywords)}
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float) else None
