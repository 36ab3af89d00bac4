"""The Fisher's density, and its profile over layers."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .style import BLUE, GREY, panels, styled


@styled
def spectral_density(values: Tensor, shares: Tensor) -> Figure:
    """The share of eigenvalues above each value, which needs no choice of bins or kernel."""
    figure, ((axis,),) = panels(1, 1, 2.4)
    values, order = values.sort(descending=True)
    shown = values > 1e-9 * values[0]
    axis.step(values[shown], shares[order].cumsum(0)[shown], color=BLUE, where="post")
    axis.set(
        xscale="log", yscale="log", xlabel="Fisher eigenvalue", ylabel="share of eigenvalues above"
    )
    return figure


@styled
def layer_profiles(layers: Mapping[str, Mapping[str, float]]) -> Figure:
    """Each layer's smallest Fisher eigenvalue, smallest activation and stable rank."""
    labels = {
        "fisher_min": "smallest Fisher eigenvalue",
        "activation_min": "smallest activation $\\sigma$",
        "stable_rank": "activations' stable rank",
    }
    figure, (axes,) = panels(1, 3, 0.7 + 0.11 * len(layers), sharey=True)
    rows = torch.arange(len(layers))
    for axis, (key, label) in zip(axes, labels.items(), strict=True):
        values = [layer[key] for layer in layers.values()]
        axis.plot(values, rows, "o", color=BLUE, markersize=3)
        axis.set(
            xlabel=label, xscale="log" if key != "stable_rank" and max(values) > 0 else "linear"
        )
        axis.tick_params("x", which="minor", labelbottom=False)
        axis.grid(axis="y", color=GREY, linewidth=0.3, linestyle=":")
    axes[0].set_yticks(rows, layers, size=6)
    axes[0].set_ylim(len(layers) - 0.5, -0.5)
    return figure
