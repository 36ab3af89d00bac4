"""The shipped configs. Each file's first line describes it; an `Overlays:` line names its base."""

import re
from pathlib import Path

_FOLDER = Path(__file__).parent


def descriptions() -> dict[str, str]:
    """Each shipped config's name and first line."""
    paths = sorted(_FOLDER.glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for path in paths}


def files(name: str) -> list[Path]:
    """The files that make up a shipped config, its base first."""
    path = _FOLDER / f"{name}.yaml"
    base = re.search(r"^# Overlays: (\S+)$", path.read_text("utf-8"), re.MULTILINE)
    return [*(files(base[1]) if base else []), path]
