"""What a pretrained model settles by its name, and what a run keeps of it.

A run reopens with no download, and whatever has become of the model that it started from. These
methods are optional. `arguments` are those of the class's constructor, as a dict.

| method | of | does |
| --- | --- | --- |
| `data_arguments(arguments)` | the model | Gives values for the data's arguments that are null. |
| `save_architecture(folder)` | the model | Writes what it needs besides its weights. |
| `save_preprocessing(folder)` | the data | Writes what turns a user's input into a model's. |
| `reopening_arguments(arguments, folder)` | either | Gives the arguments that read those back. |
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jsonargparse import Namespace


def completed(config: Namespace, architecture: Path | None) -> Namespace:
    """A copy of `config` to build from. The run's recorded settings stay as they were given."""
    config = config.clone()
    parts = {
        name: (resolve_name(part["class_path"]), part["init_args"])
        for name in ("model", "data")
        if (part := config.get(name)) and "init_args" in part
    }
    for kind, arguments in parts.values():
        if architecture and hasattr(kind, "reopening_arguments"):
            for name, value in kind.reopening_arguments(arguments.as_dict(), architecture).items():
                arguments[name] = value
    if len(parts) == 2 and hasattr(parts["model"][0], "data_arguments"):
        (kind, arguments), (_, data) = parts.values()
        for name, value in kind.data_arguments(arguments.as_dict()).items():
            if name in data and data[name] is None:
                data[name] = value
    return config


def keep_architecture(model: Any, data: Any, folder: Path) -> None:
    if hasattr(model, "save_architecture"):
        model.save_architecture(folder)
    if hasattr(data, "save_preprocessing"):
        data.save_preprocessing(folder)
