"""Read configs and sweep files as YAML 1.2, in which `on` is a word and `010` is ten."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, YAMLError
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor

from .. import configs
from .errors import RunError


def load_yaml(text: str) -> Any:
    return deepcopy(_parsed(text))


def find_file(name: str, shipped: Path, beside: Path = Path()) -> Path:
    """The file of that name in the folder `shipped`, or else at that path from `beside`."""
    names = configs.descriptions(shipped)
    path = shipped / f"{name}.yaml" if name in names else beside / Path(name).expanduser()
    if not path.exists():
        close = get_close_matches(path.stem, names, 1)
        hint = f"Did you mean {close[0]}?" if close else "`gaugelab configs` lists them."
        raise RunError(f"{name!r} is neither a file nor a shipped name. {hint}")
    return path


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        contents = load_yaml(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise RunError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, YAMLError) as error:
        message = str(error).replace("<unicode string>", str(path))
        raise RunError(f"Cannot read {path}: {message}") from None
    if not isinstance(contents, dict):
        raise RunError(f"{path} holds no settings: it should have lines like `key: value`.")
    return contents


def config_files(path: Path, extending: tuple[Path, ...] = ()) -> dict[Path, dict[str, Any]]:
    """A config's file and those that it `extends`, with their contents, the bases first."""
    if path.resolve() in extending:
        raise RunError(f"{path} extends itself, directly or through other configs.")
    contents = read_mapping(path)
    refuse_repeated_options(contents, str(path))
    bases = contents.get("extends") or []
    bases = bases if isinstance(bases, list) else [bases]
    if not all(isinstance(base, str) for base in bases):
        raise RunError(f"{path}: `extends` must name a config, or list several.")
    files = {}
    for base in bases:
        found = find_file(base, configs.RUNS, path.parent)
        files |= config_files(found, (*extending, path.resolve()))
    return files | {path: contents}


def by_option(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under the dotted names that they have on the command line."""
    if not isinstance(settings, dict):
        yield prefix, settings
        return
    for key, value in settings.items():
        parts = (prefix, *str(key).split("."))
        name = ".".join(part for part in parts if part not in ("", "init_args", "class_path"))
        yield from by_option(value, name)


def refuse_repeated_options(settings: dict[str, Any], where: str) -> None:
    """`a.b: 1` and `a: {b: 2}` are different keys to YAML, and one option to the parser."""
    for name, count in Counter(name for name, _ in by_option(settings)).items():
        if count > 1:
            raise RunError(f"{where} sets {name} twice.")


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    """The reader is pure Python, and a command meets each part of its settings many times."""
    reader = YAML(typ="safe", pure=True)
    reader.Composer, reader.Constructor = _UniqueKeys, _DatesAsText
    return reader.load(text)


class _UniqueKeys(Composer):
    """The library's own check skips every mapping that has a `<<` merge."""

    def compose_mapping_node(self, anchor: Any) -> MappingNode:
        node, lines = super().compose_mapping_node(anchor), {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise YAMLError(f"the key {name!r} is on line {lines[name]} and on line {line}.")
            lines[name] = line
        return node


class _DatesAsText(SafeConstructor):
    """YAML 1.2 has no dates, so a folder may be called 2026-05-01."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
