"""Singular orders: read along a run, or scanned at one checkpoint."""

from collections.abc import Mapping
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from ..measures.order import OBSERVABLES, Fit
from ..measures.scan import Scan
from .style import BLUE, GREEN, GREY, ORANGE, panels, styled

_OBSERVABLES = (
    ("smallest Fisher eigenvalue", "o", BLUE),
    ("Fisher determinant", "s", ORANGE),
    ("smallest activation", "^", GREEN),
)


@styled
def order_table(fits: Mapping[str, Mapping[str, Fit]]) -> Figure:
    """The order that each observable read along a run, layer by layer."""
    figure, ((axis,),) = panels(1, 1, 0.9 + 0.13 * len(fits))
    for number, (observable, (label, marker, colour)) in enumerate(
        zip(OBSERVABLES, _OBSERVABLES, strict=True)
    ):
        read = {row: k for row, cells in enumerate(fits.values()) if (k := cells[observable].order)}
        rows = [row + (number - 1) / 5 for row in read]
        axis.plot(list(read.values()), rows, marker, color=colour, markersize=3.5, label=label)
    _order_axis(axis, {name: [fit.order for fit in cells.values()] for name, cells in fits.items()})
    figure.legend(loc="outside upper center", ncols=3)
    return figure


@styled
def order_scans(scans: Mapping[str, Scan]) -> Figure:
    """The Fisher along each dead direction, the order of its slope, and the checkpoint's place."""
    height = max(2.4, 0.9 + 0.13 * len(scans))
    figure, ((curves, orders, places),) = panels(1, 3, height, width_ratios=(3, 2, 2))
    for row, scan in enumerate(scans.values()):
        colour = colormaps["viridis"](0.85 * row / max(1, len(scans) - 1))
        style = {"color": colour, "markersize": 3.5}
        places.plot(scan.distance, row, "o", **style)
        if scan.fisher.all():
            curves.loglog(scan.distances, scan.fisher, ".-", color=colour, linewidth=0.7, ms=2)
        if scan.order:
            orders.plot(scan.order, row, "o", **style)
    curves.set(xlabel="distance $t$ from the singular point", ylabel="Fisher along the direction")
    _order_axis(orders, {name: [scan.order] for name, scan in scans.items()})
    nearest = min((scan.distance for scan in scans.values()), default=1.0)
    places.set(xlabel="the checkpoint's $t$", xscale="log", xlim=(min(0.01, nearest / 2), 1.3))
    places.set(ylim=orders.get_ylim())
    places.set_yticks(orders.get_yticks(), [])
    places.grid(axis="y", color=GREY, linewidth=0.3, linestyle=":")
    return figure


def _order_axis(axis: Any, orders: Mapping[str, list[float | None]]) -> None:
    """A row for each layer, over a scale of k."""
    highest = round(max([3.0, *(k for row in orders.values() for k in row if k)]))
    for row, found in enumerate(orders.values()):
        if not any(found):
            style = {"size": 6, "color": GREY, "va": "center"}
            axis.text(0.85, row, "not readable", **style)
    axis.set_xticks(range(1, highest + 1))
    axis.set_yticks(range(len(orders)), orders, size=6)
    axis.set(xlabel="singular order $k$", xlim=(0.7, highest + 0.6))
    axis.set_ylim(max(1, len(orders)) - 0.5, -0.5)
    axis.grid(color=GREY, linewidth=0.3, linestyle=":")
