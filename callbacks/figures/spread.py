"""One quantity under several settings: through training, or against an option."""

import textwrap
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from .style import GREY, PALETTE, WIDTH, styled

Curve = Mapping[int, float]  # step -> value
MAX_POINTS = 500


@styled
def spread_over_seeds(
    settings: Mapping[str, Sequence[Curve]],
    quantity: str,
    parents: Sequence[Curve] = (),
    branch_steps: Sequence[int] = (),
) -> Figure:
    """The median and the range at the steps that all of a setting's seeds have.

    Where some seeds have stopped, a median of the rest would mislead, so those are drawn singly.
    If the runs are branches, the median of their `parents` is drawn over the steps that they share.
    """
    entries = len(settings) + bool(parents)
    named = entries > 1
    figure = Figure(figsize=(WIDTH / 2, 2.2 + 0.16 * entries * named))
    axis, lines = figure.subplots(), {}
    for (name, seeds), colour in zip(settings.items(), cycle(PALETTE), strict=False):
        steps, values = _common_steps(seeds)
        if steps:
            (lines[name],) = axis.plot(steps, np.median(values, 0), color=colour)
            axis.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.15, lw=0)
        for curve in seeds:
            rest = _thin([step for step in curve if not steps or step >= steps[-1]])
            axis.plot(rest, [curve[step] for step in rest], color=colour, lw=0.5, alpha=0.7)
    for step in branch_steps:
        axis.axvline(step, color=GREY, linewidth=0.6, linestyle=":")
    steps, values = _common_steps(parents)
    if steps:
        median, shared = np.median(values, 0), bisect_right(steps, max(branch_steps, default=0))
        axis.plot(steps, median, "--", color="black", lw=0.7)
        (lines["parent"],) = axis.plot(steps[:shared], median[:shared], color="black")

    low, high = axis.dataLim.intervaly
    if low >= 0 and "accuracy" not in quantity and high > 30 * axis.dataLim.minposy:
        axis.set_yscale("log", nonpositive="mask")
    steps = [step for seeds in settings.values() for curve in seeds for step in curve]
    if 10 * np.median(steps) < max(steps):  # a logarithmic schedule
        axis.set_xscale("symlog", linthresh=1, linscale=0.3)
        axis.set_xlim(left=0)
    axis.minorticks_off()
    axis.set_xlabel("step")
    axis.set_title(quantity, loc="left", parse_math=False)
    if named:
        _add_legend(figure, lines)
    return figure


@styled
def search_profile(
    variants: Mapping[str, Mapping[float, float]], option: str, quantity: str
) -> Figure:
    """A quantity against an option such as the rate. Each variant's first point gets a ring."""
    named = len(variants) > 1
    figure = Figure(figsize=(WIDTH / 2, 2.2 + 0.16 * len(variants) * named))
    axis, lines = figure.subplots(), {}
    for (name, points), colour in zip(variants.items(), cycle(PALETTE), strict=False):
        if points:
            (lines[name],) = axis.plot(
                *zip(*sorted(points.items()), strict=True), ".-", color=colour
            )
            axis.plot(*next(iter(points.items())), "o", color=colour, fillstyle="none", ms=8)
    if axis.dataLim.x1 > 3 * axis.dataLim.x0 > 0:
        axis.set_xscale("log")
        axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.xaxis.set_major_formatter("{x:g}")
    axis.minorticks_off()
    axis.set_xlabel(option, parse_math=False)
    axis.set_title(quantity, loc="left", parse_math=False)
    if named:
        _add_legend(figure, lines)
    return figure


def _add_legend(figure: Figure, lines: Mapping[str, Line2D]) -> None:
    if lines:
        labels = [textwrap.shorten(name, 60, placeholder="…") for name in lines]
        legend = figure.legend(lines.values(), labels, loc="outside lower left", labelspacing=0.2)
        for text in legend.get_texts():
            text.set_parse_math(False)


def _common_steps(curves: Sequence[Curve]) -> tuple[list[int], np.ndarray]:
    """The steps that every curve has, and the values there, [curves, steps]."""
    steps = _thin(sorted(set(curves[0]).intersection(*curves))) if curves else []
    return steps, np.array([[curve[step] for step in steps] for curve in curves])


def _thin(steps: list[int]) -> list[int]:
    """At most about `MAX_POINTS` of them, the last included."""
    return steps[:: -(1 + len(steps) // MAX_POINTS)][::-1]
