"""The report's page: one HTML file, with no script and nothing to fetch."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure

from ...callbacks import figures
from ..errors import RunWarning
from ..runs.events import Curves
from ..sweeps.statistics import Estimate, wilson
from ..sweeps.study import Setting, axes_of, by_variant
from .parents import Parents

_DETAILS = re.compile(r"(?!gauge/).*/.*/.*|fisher/(lambda_\d+|residual|trace_error|cells)")


def render(drawn: list[Setting], asked: list[str], **contents: Any) -> tuple[str, list[str]]:
    """The page with the curves of the `drawn` settings, and notes on curves that lack steps."""
    with warnings.catch_warnings(record=True, action="always", category=RunWarning) as caught:
        curves = {s.name: [run.folder.read_curves() for run in s.runs] for s in drawn}
        parents = Parents.of([run for setting in drawn for run in setting.runs])
    notes = [str(warning.message) for warning in caught or () if warning.category is RunWarning]
    html = (
        _environment()
        .get_template("report.html")
        .render(
            version=version("gaugelab"),
            drawn=drawn,
            notes=notes,
            parents=parents,
            plots=list(_plots(curves, parents, asked)),
            options=_options(drawn),
            **contents,
        )
    )
    return html, notes


def profiles(settings: list[Setting], tag: str, better: str) -> Iterator[tuple[str, bytes]]:
    """An SVG for each numeric option of the grid: the best `tag` at each value, by variant."""
    lines: dict[str, dict[str, dict[float, float]]] = {}  # by option, variant and value
    for variant in by_variant(settings):
        for option, axis in axes_of(variant).items():
            line = lines.setdefault(option, {}).setdefault(variant[0].labels.get("variant", ""), {})
            for setting in sorted(variant, key=lambda setting: setting.rank(tag, better)):
                if found := setting.estimate(tag):
                    line.setdefault(axis.number_of(setting.value(option)), found.mean)
    # Every plot lists every variant, so that each keeps its colour and its name.
    empty = {setting.labels.get("variant", ""): {} for setting in settings}
    for option, variants in lines.items():
        yield option, _svg(figures.search_profile(empty | variants, option, tag))


def _svg(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figures.write(figure, picture, "svg")
    return picture.getvalue()


def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"number": _number, "with_margin": with_margin, "embed": _embed}
    environment.globals["wilson"] = wilson
    return environment


def _plots(
    runs: dict[str, list[Curves]], parents: Parents, asked: list[str]
) -> Iterator[tuple[str, bytes]]:
    """An SVG for each tag that is a curve. Details, such as by layer, only if asked for."""
    tags = {
        tag
        for seeds in runs.values()
        for curves in seeds
        for tag, curve in curves.items()
        if len(curve) > 1 and (tag in asked or not _DETAILS.fullmatch(tag))
    }
    first = [*asked, "val/accuracy", "val/loss", "train/accuracy", "train/loss"]
    for tag in dict.fromkeys(tag for tag in [*first, *sorted(tags)] if tag in tags):
        lines = {name: [c[tag] for c in seeds if tag in c] for name, seeds in runs.items()}
        earlier = [curves[tag] for curves in parents.curves if tag in curves]
        yield tag, _svg(figures.spread_over_seeds(lines, tag, earlier, parents.steps))


def _options(settings: list[Setting]) -> dict[str, list[Any]]:
    """Each option that is set, with its value under each of `settings`."""
    configs = [
        next((run.identity.options for run in setting.runs if run.identity), {})
        for setting in settings
    ]
    if len(settings[0].runs) > 1:
        configs = [config | {"seed_everything": None} for config in configs]
    names = dict.fromkeys(name for c in configs for name, value in c.items() if value is not None)
    return {name: [config.get(name) for config in configs] for name in names}


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def with_margin(found: Estimate | None) -> str:
    if found is None:
        return "none"
    if found.margin is None:
        return _number(found.mean)
    rounded = round(found.margin, 1 - math.floor(math.log10(found.margin or 1)))
    return f"{_number(found.mean)} ± {_number(rounded)}"


def _embed(contents: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"
