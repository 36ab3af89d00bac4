"""The shipped configs. Each file's first line describes it; an `Overlays:` line names its base."""

import re
from pathlib import Path

RUNS = Path(__file__).parent
SWEEPS = RUNS / "sweeps"


def descriptions(folder: Path = RUNS) -> dict[str, str]:
    """Each shipped config's name and first line."""
    paths = sorted(folder.glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for path in paths}


def files(name: str) -> list[Path]:
    """The files that make up a shipped config, its base first."""
    path = RUNS / f"{name}.yaml"
    base = re.search(r"^# Overlays: (\S+)$", path.read_text("utf-8"), re.MULTILINE)
    return [*(files(base[1]) if base else []), path]
