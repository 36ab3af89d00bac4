"""Two runs side by side."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure

from .style import BLUE, GREY, ORANGE, panels, styled


@styled
def comparison(lines: Mapping[str, Sequence[float]], similarities: Mapping[str, float]) -> Figure:
    """The loss along each named line between two models' weights, and their layers' CKA."""
    height = max(2.4, 0.7 + 0.11 * len(similarities))
    figure, (axes,) = panels(1, 2 if lines else 1, height)
    for (label, losses), colour in zip(lines.items(), (ORANGE, BLUE), strict=False):
        shares = torch.linspace(0, 1, len(losses))
        axes[0].plot(shares, losses, "o-", color=colour, markersize=2.5, label=label)
    if lines:
        axes[0].set(xlabel="share of the way from the first run", ylabel="held-out loss")
        axes[0].set_box_aspect(0.7)
        axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    axis, rows = axes[-1], range(len(similarities))
    axis.plot(list(similarities.values()), rows, "o", color=BLUE, markersize=3)
    axis.set_yticks(rows, similarities, size=6)
    axis.set(xlabel="linear CKA", xlim=(min([0, *similarities.values()]) - 0.02, 1.02))
    axis.grid(axis="y", color=GREY, linewidth=0.3, linestyle=":")
    axis.invert_yaxis()
    return figure
