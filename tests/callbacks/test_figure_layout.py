"""Figures whose parts must stay apart, and inside their axes."""

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from gaugelab.callbacks import figures


def drawn(figure):
    FigureCanvasAgg(figure).draw()
    return figure


def test_the_coefficients_legend_leaves_the_localization_readable():
    curves = {
        "train/loss": {0: 0.014, 600: 0.01},
        "llc/reading": {0: 120.0, 600: 170.0},
        "llc/mean": {0: float("nan"), 600: 170.0},
        "llc/error": {0: 2.0, 600: 2.0},
        "llc/localization": {0: 0.129, 600: 9.38},
    }
    axis = drawn(figures.coefficient_history(curves)).axes[1]
    (label,) = [text for text in axis.findobj(Text) if "0.129 to 9.38" in text.get_text()]
    assert not label.get_window_extent().overlaps(axis.get_legend().get_window_extent())


@pytest.mark.parametrize("count", [1, 2, 30])
def test_the_first_and_last_layers_markers_are_whole(count):
    profile = {"fisher_min": 1e-3, "activation_min": 0.1, "stable_rank": 3.0}
    axis = drawn(figures.layer_profiles({f"layer{n}": profile for n in range(count)})).axes[0]
    (line,), box = axis.lines, axis.get_window_extent()
    heights = axis.transData.transform(line.get_xydata())[:, 1]
    radius = line.get_markersize() / 2 * axis.figure.dpi / 72
    assert box.y0 + radius < heights.min() <= heights.max() < box.y1 - radius
    assert heights[0] == heights.max()
