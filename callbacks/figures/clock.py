"""The Fourier circuit of a modular table."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..measures.cycles import Cycles
from ..measures.spectral import Group, gini, key_frequencies
from .style import BLUE, GREY, ORANGE, panels, styled

CORNER = 40  # tokens along each side of a neuron's map


@styled
def spectra(
    amplitudes: Mapping[str, Tensor], bases: Mapping[str, Group], group: str | None = None
) -> Figure:
    """The embedding's amplitude by frequency in each basis.

    Key frequencies are marked only in the basis named `group`, whose law the task is.
    """
    figure, (axes,) = panels(1, len(bases), 2.3, sharey=True)
    for axis, (name, basis) in zip(axes, bases.items(), strict=True):
        spectrum, frequencies = amplitudes[name], basis.frequencies
        is_key = torch.isin(frequencies, key_frequencies(spectrum, basis)) & (name == group)
        width = min(3.0, 150 / int(frequencies.max()))
        colours = [ORANGE if key else GREY for key in is_key]
        axis.vlines(frequencies, 0, spectrum, colors=colours, linewidth=max(0.5, width))
        if keys := ", ".join(map(str, frequencies[is_key][:12].tolist())):
            axis.text(
                0.5,
                1,
                f"key: $k$ = {keys}",
                color=ORANGE,
                ha="center",
                va="top",
                transform=axis.transAxes,
            )
        axis.set(title=f"{name} basis (Gini {gini(spectrum):.2f})", xlabel="frequency $k$")
        if not isinstance(basis, Cycles):
            axis.set_xlabel("irreducible representation $k$")
            if len(frequencies) <= 16:
                sides = [basis.irreps[k].shape[1] for k in frequencies]
                names = [f"{k}\n$d$ = {d}" for k, d in zip(frequencies, sides, strict=True)]
                axis.set_xticks(frequencies, names)
    axes[0].set(
        ylabel="amplitude", ylim=(0, 1.15 * max(float(s.max()) for s in amplitudes.values()))
    )
    return figure


@styled
def neuron_maps(
    maps: Tensor, group: Cycles, titles: Sequence[str], label: str = "log ", corner: int = CORNER
) -> Figure:
    """A `corner` of activations [neurons, a, b] in the group's order, below numerical order."""
    numerical = group.tokens.flatten().argsort()
    rows = {"": maps[:, numerical][:, :, numerical]} | {label: maps}
    figure, axes = panels(len(rows), len(maps), 0.2 + 1.8 * len(rows), sharey="row")
    for row, (prefix, images) in zip(axes, rows.items(), strict=True):
        first = 0 if prefix else int(group.tokens.min())
        span = (first - 0.5, first + min(corner, len(group)) - 0.5)
        for axis, image in zip(row, images[:, :corner, :corner], strict=True):
            axis.imshow(image.numpy(), origin="lower", extent=span * 2, interpolation="nearest")
            axis.set_xlabel(f"{prefix}$b$")
            axis.spines[:].set_visible(False)
        row[0].set_ylabel(f"{prefix}$a$")
    for axis, title in zip(axes[0], titles, strict=True):
        axis.set_title(title, size=7.5)
    return figure


@styled
def singular_vectors(
    embedding: Tensor, group: Cycles, label: str = "log ", count: int = 4
) -> Figure:
    """The centred embedding's leading left singular vectors, and each folded at its frequency."""
    rows = embedding.detach().double().cpu()[group.tokens.flatten()]
    vectors, values, _ = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    count = min(count, len(values), len(group) - 1)
    layout = {"sharex": "col", "sharey": True, "width_ratios": (3, 1)}
    figure, axes = panels(count, 2, 0.4 + 0.85 * count, **layout)
    for index, (ordered, folded) in enumerate(axes):
        vector = vectors[:, index]
        share, best = group.energies(vector[:, None])[:, 0].max(0)
        frequency = int(group.frequencies[best])
        ordered.plot(vector, color=GREY, linewidth=0.5)
        ordered.plot(vector, ".", color=BLUE, markersize=2.5)
        ordered.set_ylabel(f"$u_{index + 1}$")
        ordered.set_title(rf"$\sigma_{index + 1}$ = {values[index]:.2f}", loc="left", size=7.5)
        folded.plot(group.phases(frequency), vector, ".", color=BLUE, markersize=2.5)
        folded.set_title(f"$k$ = {frequency} holds {share:.1%}", size=7.5)
    axes[-1, 0].set_xlabel(f"{label}$a$")
    axes[-1, 1].set_xlabel("phase at $k$, in turns")
    return figure
