"""Attention patterns."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from torch import Tensor

from ..errors import MeasurementError
from .style import WIDTH, panels, styled

MAX_COLUMNS = 4
MAX_LABELS = 24


@styled
def attention_heads(pattern: Tensor, labels: Sequence[object] | None = None) -> Figure:
    """One panel a head, of a pattern [heads, queries, keys]. A batch of them is averaged.

    Args:
        pattern: One layer's, as `run.attention` gives it.
        labels: A name for each position, such as its token.
    """
    pattern = pattern.detach().float().cpu()
    pattern = pattern.mean(0) if pattern.ndim == 4 else pattern
    heads, queries, keys = pattern.shape
    if labels is not None and len(labels) != keys:
        raise MeasurementError(f"There are {len(labels)} labels for {keys} positions.")
    columns = min(heads, MAX_COLUMNS)
    rows, side = math.ceil(heads / columns), (WIDTH - 1) / max(columns, 2)
    figure, axes = panels(rows, columns, 0.5 + side * rows, sharex=True, sharey=True)
    for head, axis in enumerate(axes.flat):
        axis.set_visible(head < heads)
        axis.spines[:].set_visible(True)
    images = [
        axis.imshow(weights.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        for axis, weights in zip(axes.flat, pattern, strict=False)
    ]
    for head, axis in enumerate(axes.flat[:heads]):
        axis.set_title(f"head {head}")
        axis.tick_params(labelbottom=head + columns >= heads)
        if labels is not None and keys <= MAX_LABELS:
            names = [str(label).replace("\n", "\\n") for label in labels]
            turned = 90 if max(map(len, names)) > 2 else 0
            axis.set_xticks(range(keys), names, rotation=turned, parse_math=False)
            axis.set_yticks(range(queries), names[-queries:], parse_math=False)
    figure.supxlabel("key", size=8)
    figure.supylabel("query", size=8)
    figure.colorbar(images[0], ax=axes, label="attention", shrink=0.8 / rows**0.5)
    return figure
