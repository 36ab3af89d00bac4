"""Constructor arguments as plain data, so that checkpoints load with `weights_only=True`."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any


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
