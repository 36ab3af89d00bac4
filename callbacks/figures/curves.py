"""Training curves."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from .style import BLUE, GREEN, GREY, ORANGE, PURPLE, panels, styled

Curves = Mapping[str, Mapping[int, float]]  # tag -> step -> value

_PANELS = {
    "accuracy": {
        "train/accuracy": ("train", BLUE),
        "val/accuracy": ("held out", ORANGE),
        "val/interior_accuracy": ("interior", GREEN),
        "val/zero_shot_accuracy": ("zero-shot", GREEN),
    },
    "loss": {
        "train/loss": ("train", BLUE),
        "val/loss": ("held out", ORANGE),
        "spectrum/restricted_loss": ("restricted", GREEN),
        "spectrum/excluded_loss": ("excluded", PURPLE),
    },
    "Gini coefficient": {
        "spectrum/gini_multiplicative": ("multiplicative", GREEN),
        "spectrum/gini_group": ("group", GREEN),
        "spectrum/gini_additive": ("additive", GREY),
    },
}


@styled
def training_curves(curves: Curves) -> Figure:
    """Accuracy, loss and sparsity against the step, as far as `curves` has them."""
    shown = {name: lines for name, lines in _PANELS.items() if any(tag in curves for tag in lines)}
    first = min(curves.get("train/loss", [1]))
    figure, (axes,) = panels(1, max(1, len(shown)), 2.4, sharex=True)
    for axis, (name, lines) in zip(axes, shown.items(), strict=False):
        for tag, (label, colour) in lines.items():
            if points := {
                step: value for step, value in curves.get(tag, {}).items() if step >= first
            }:
                marker = "." if len(points) == 1 else None
                axis.plot(points.keys(), points.values(), label=label, color=colour, marker=marker)
        for step in curves.get("grok/step", {}):
            axis.axvline(step, color=GREY, linewidth=0.6, linestyle=":")
        axis.set(xlabel="step", ylabel=name, xscale="log")
        if name == "loss":
            axis.set_yscale("log")
        else:
            axis.set_ylim(-0.02, 1.02)
        axis.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=2,
            handlelength=1.2,
            columnspacing=1,
            borderaxespad=0,
        )
    return figure
