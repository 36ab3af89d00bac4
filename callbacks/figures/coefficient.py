"""The learning coefficient through training."""

import math

from matplotlib.figure import Figure

from .curves import Curves
from .style import BLUE, GREEN, GREY, ORANGE, panels, styled

_LOSSES = {"train/loss": ("train", BLUE), "val/loss": ("held out", ORANGE)}


def is_loss(tag: str) -> bool:
    """Whether a tag is a training or a validation loss, such as `val/loss` or `train_loss`."""
    return tag.startswith(("train", "val")) and tag.endswith("loss")


@styled
def coefficient_history(curves: Curves) -> Figure:
    """The losses beside the coefficient, from a run's curves. Bars are two standard errors."""
    figure, ((losses, axis),) = panels(1, 2, 2.4, sharex=True)
    for tag in filter(is_loss, curves):
        label, colour = _LOSSES.get(tag, (tag, None))
        losses.plot(curves[tag].keys(), curves[tag].values(), label=label, color=colour)
    losses.set(xlabel="step", ylabel="loss", yscale="log" if losses.lines else "linear")

    readings = curves["llc/reading"]
    axis.plot(readings.keys(), readings.values(), color=GREY, linewidth=0.6)
    trusted = [step for step in readings if not math.isnan(curves["llc/mean"].get(step, math.nan))]
    doubtful = [step for step in readings if step not in trusted]
    kinds = (("estimate", trusted, GREEN, GREEN), ("not to be trusted", doubtful, GREY, "white"))
    for label, steps, colour, fill in (kind for kind in kinds if kind[1]):
        values, errors = ([curves[tag][s] for s in steps] for tag in ("llc/reading", "llc/error"))
        style = {"color": colour, "markerfacecolor": fill, "markersize": 3.5, "linewidth": 0.8}
        axis.errorbar(steps, values, [2 * e for e in errors], fmt="o", label=label, **style)
    least, most = (f"{f(curves['llc/localization'].values()):.3g}" for f in (min, max))
    localization = rf"at $\gamma$ = {least}" + f" to {most}" * (most != least)
    axis.set(xlabel="step", ylabel=f"learning coefficient\n{localization}", ylim=(0, None))
    first = min((step for step in readings if step), default=1)
    if max(readings) >= 30 * first:  # the steps are spread on a logarithmic schedule
        axis.set_xscale("symlog", linthresh=first, linscale=0.3)
        axis.set_xlim(-first / 2, 1.2 * max(readings))
    for panel in (panel for panel in (losses, axis) if panel.lines):
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0)
    return figure
