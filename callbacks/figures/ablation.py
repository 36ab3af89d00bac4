"""The ablation's heat map."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from .style import ORANGE, panels, styled


@styled
def ablation_map(
    drops: Tensor, cases: Sequence[str], rows: Sequence[str], factors: Tensor
) -> Figure:
    """Falls in accuracy, [cases, rows], with the entries where `factors` is true framed."""
    figure, ((axis,),) = panels(1, 1, 0.9 + 0.26 * len(cases))
    image = axis.imshow(drops.numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for y, line in enumerate(drops.tolist()):
        for x, drop in enumerate(line):
            colour = "white" if drop > 0.5 else "black"
            axis.text(x, y, f"{drop:z.2f}", ha="center", va="center", size=6, color=colour)
            if factors[y, x]:
                axis.add_patch(
                    Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, color=ORANGE, clip_on=False)
                )
    axis.set_xticks(range(len(rows)), rows)
    axis.set_yticks(range(len(cases)), cases)
    axis.set_xlabel("ablated row (factors of the modulus are framed)")
    axis.spines[:].set_visible(False)
    figure.colorbar(image, label="fall in accuracy", pad=0.02, aspect=4 + 2 * len(cases))
    return figure
