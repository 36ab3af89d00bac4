"""One look for every figure: a two-column page's width, and colours safe for colour blindness."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import IO, Any, ParamSpec

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

P = ParamSpec("P")

BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#999999"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, "#E69F00", "#56B4E9", "#000000", GREY)
WIDTH = 7.0  # inches

_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.prop_cycle": cycler(color=PALETTE),
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "figure.dpi": 120,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draw in this style without touching the caller's matplotlib settings."""

    @wraps(draw)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **kwargs)

    return wrapper


def panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, Any]:
    """A figure and its [rows, columns] axes."""
    figure = Figure(figsize=(WIDTH, height))
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def write(figure: Figure, target: Path | IO[bytes], kind: str) -> None:
    """Render a figure in a format such as `png`, `pdf` or `svg`."""
    with matplotlib.rc_context(_STYLE):
        figure.savefig(target, format=kind, dpi=200)
        figure.set_layout_engine("none")  # solved once; it is half the cost of each further copy


def save(figure: Figure, stem: Path) -> None:
    """Write `stem.png` and `stem.pdf`."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for kind in ("png", "pdf"):
        write(figure, Path(f"{stem}.{kind}"), kind)
