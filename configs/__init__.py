"""The shipped configs. Each file's first line describes it."""

from pathlib import Path

RUNS = Path(__file__).parent
SWEEPS = RUNS / "sweeps"


def descriptions(folder: Path = RUNS) -> dict[str, str]:
    """Each shipped config's name and first line."""
    paths = sorted(folder.glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for path in paths}
