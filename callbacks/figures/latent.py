"""A JEPA's prototypes and angles."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .style import BLUE, GREY, panels, styled


@styled
def prototype_ring(components: Tensor, shares: Tensor, cosines: Tensor) -> Figure:
    """The prototypes' first two principal components, joined in order, and their cosines."""
    figure, ((ring, matrix),) = panels(1, 2, 3.0)
    x, y = components[[*range(len(components)), 0], :2].T
    ring.plot(x, y, color=GREY, linewidth=0.7)
    ring.plot(x, y, "o", color=BLUE, markersize=4)
    for digit in range(len(components)):
        # Where an even frequency leads, opposite digits coincide; one is then labelled inside.
        point = components[digit, :2]
        hidden = ((components[:digit, :2] - point).norm(dim=1) < 0.15 * point.norm()).any()
        ring.text(
            *(point * (0.85 if hidden else 1.13)).tolist(), str(digit), ha="center", va="center"
        )
    ring.set(xlabel=f"PC 1 ({shares[0]:.0%})", ylabel=f"PC 2 ({shares[1]:.0%})")
    ring.set_aspect("equal", adjustable="datalim")
    ring.margins(0.13)
    image = matrix.imshow(cosines.numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
    matrix.set(
        xticks=range(len(cosines)), yticks=range(len(cosines)), xlabel="digit", ylabel="digit"
    )
    matrix.spines[:].set_visible(False)
    figure.colorbar(image, label="cosine")
    return figure


@styled
def angle_history(steps: Sequence[int], angles: Tensor, period: int) -> Figure:
    """Each plane's angle, [steps, planes], in units of one `period`-th of a turn."""
    figure, ((axis,),) = panels(1, 1, 2.6)
    frequencies = angles * period / (2 * torch.pi)
    axis.plot(steps, frequencies, color=BLUE, linewidth=0.7, alpha=0.7)
    ticks = range(int(frequencies.min().round()), int(frequencies.max().round()) + 1)
    axis.set(xlabel="step", ylabel=rf"angle / $(2\pi / {period})$", yticks=ticks)
    axis.grid(axis="y", color=GREY, linewidth=0.4, linestyle=":")
    return figure
