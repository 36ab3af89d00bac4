"""The number line and the distance effect."""

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ..measures.ordinal import correlation
from .style import BLUE, ORANGE, panels, styled


@styled
def number_line(components: Tensor, shares: Tensor, ranks: Tensor) -> Figure:
    """Items in the plane of their first two principal components, and the first against rank."""
    figure, ((plane, line),) = panels(1, 2, 2.4, width_ratios=(3, 2))
    agreement = correlation(components[:, 0], ranks)
    first = components[:, 0] * (1 if agreement >= 0 else -1)  # its sign is arbitrary
    points = plane.scatter(first, components[:, 1], c=ranks, s=22)
    plane.set_aspect("equal", adjustable="datalim")
    plane.set(xlabel=f"PC 1 ({shares[0]:.1%})", ylabel=f"PC 2 ({shares[1]:.1%})")
    figure.colorbar(points, label="rank", ticks=MaxNLocator(5, integer=True))
    line.plot(ranks, first, "o", color=BLUE, markersize=3.5)
    line.set(xlabel="rank", ylabel="PC 1", title=f"correlation {abs(agreement):.3f}")
    line.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


@styled
def distance_effect(margins: Tensor, gaps: Tensor) -> Figure:
    """The mean logit margin and the mean embedding gap at each rank distance from 1 up."""
    figure, (axes,) = panels(1, 2, 2.2)
    distances = torch.arange(1, len(margins) + 1)
    for axis, values, name in zip(
        axes, (margins, gaps), ("logit margin", "embedding gap"), strict=True
    ):
        axis.plot(distances, values, "o-", color=BLUE, markersize=3.5, label="held out")
        axis.plot(distances[0], values[0], "o", color=ORANGE, markersize=4.5, label="trained")
        axis.set(xlabel="rank distance", ylabel=name)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0].legend()
    return figure
