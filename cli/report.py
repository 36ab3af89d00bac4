"""`gaugelab report`: one HTML file, with no script and nothing to fetch, for a run or a sweep."""

import base64
import io
import math
import re
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..callbacks import figures
from .console import say
from .errors import RunError
from .events import read_curves
from .folder import replacing
from .settings import flatten
from .statistics import Estimate, wilson
from .study import Setting, best_of_each, criterion, read_study

HEADLINES = (
    "val/loss",
    "val/accuracy",
    "val/zero_shot_accuracy",
    "val/gap",
    "grok/step",
    "fit_seconds",
)
MAX_DRAWN = 8  # settings in one plot: as many as can be told apart by colour
_DETAILS = re.compile(r"(?!gauge/).*/.*/.*|fisher/(lambda_\d+|residual|trace_error|cells)")


def run_report(args: Sequence[str]) -> None:
    parser = ArgumentParser("gaugelab report", allow_abbrev=False)
    parser.add_argument("folder", help="a run or a sweep")
    parser.add_argument("--by", help="the tag to rank and compare by; val/loss unless given")
    parser.add_argument("--tags", nargs="+", default=[], help="more columns, and their curves")
    parser.add_argument("--success", help="what counts as a success, such as 'val/accuracy>=0.9'")
    given = parser.parse_args(args)
    folder = Path(given.folder).expanduser()
    settings = read_study(folder)
    known = sorted({tag for s in settings for trial in s.trials for tag in trial.values})
    success = criterion(given.success) if given.success else None
    asked = [tag for tag in (given.by, *given.tags, success and success[0]) if tag]
    for tag in (tag for tag in asked if tag not in known):
        hint = "".join(f" Did you mean {close}?" for close in get_close_matches(tag, known, 1))
        raise RunError(f"No finished run in {folder} has logged {tag!r}.{hint}")

    by = given.by or "val/loss"
    columns = [tag for tag in dict.fromkeys([by, *asked, *HEADLINES]) if tag in known]
    best = best_of_each(settings, by)
    ranked = list(dict.fromkeys([*best, *sorted(settings, key=lambda setting: setting.rank(by))]))
    drawn = [setting for setting in settings if setting in ranked[:MAX_DRAWN]]
    page = _environment().get_template("report.html")
    html = page.render(
        title=folder.resolve().name,
        version=version("gaugelab"),
        settings=settings,
        best=best,
        by=by,
        columns=columns,
        success=success and {"text": given.success, "test": success[1]},
        drawn=drawn,
        tags=known,
        plots=list(_plots(drawn, asked)),
        options=_options(drawn),
    )
    with replacing(folder / "report.html") as file:
        file.write(html.encode())
    for setting in best:
        found = [f"{tag} {_with_margin(setting.estimate(tag))}" for tag in columns[:3]]
        print(f"{setting.name}: {', '.join(found)}")
    say("report", str(folder / "report.html"))


def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"number": _number, "with_margin": _with_margin, "embed": _embed}
    environment.globals["wilson"] = wilson
    return environment


def _plots(settings: list[Setting], asked: list[str]) -> Iterator[tuple[str, bytes]]:
    """An SVG for each tag that is a curve. Details, such as by layer, only if asked for."""
    runs = {s.name: [read_curves(trial.folder.path) for trial in s.trials] for s in settings}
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
        picture = io.BytesIO()
        figures.write(figures.spread_over_seeds(lines, tag), picture, "svg")
        yield tag, picture.getvalue()


def _options(settings: list[Setting]) -> dict[str, list[Any]]:
    """Each option that is set, with its value under each of `settings`."""
    texts = [
        next(filter(None, (trial.folder.read_config() for trial in s.trials)), "{}")
        for s in settings
    ]
    configs = [flatten(text) for text in texts]
    if len(settings[0].trials) > 1:
        configs = [config | {"seed_everything": None} for config in configs]
    names = dict.fromkeys(name for c in configs for name, value in c.items() if value is not None)
    return {name: [config.get(name) for config in configs] for name in names}


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _with_margin(found: Estimate | None) -> str:
    if found is None:
        return "none"
    if found.margin is None:
        return _number(found.mean)
    rounded = round(found.margin, 1 - math.floor(math.log10(found.margin or 1)))
    return f"{_number(found.mean)} ± {_number(rounded)}"


def _embed(contents: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"
