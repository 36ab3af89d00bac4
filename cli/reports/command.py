"""`gaugelab report`: choose the columns and the best settings, and write `report.html`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from ..console import say
from ..errors import RunError
from ..files import write_text
from ..sweeps.index import read_ranking
from ..sweeps.study import (
    best_of_each,
    check_logged,
    criterion,
    declared_metrics,
    edge_notes,
    final_values,
    read_study,
)
from .page import profiles, render, with_margin

MAX_DRAWN = 8  # settings in one plot: as many as can be told apart by colour


def run_report(args: Sequence[str]) -> None:
    given = _parse(args)
    folder = Path(given.folder).expanduser()
    settings = read_study(folder)
    runs = [run for setting in settings for run in setting.runs]
    known = sorted({tag for run in runs for tag in final_values(run)})
    success = criterion(given.success) if given.success else None
    asked = [tag for tag in (given.by, *given.tags, success and success[0]) if tag]
    for tag in asked:
        check_logged(tag, runs, folder)

    metrics = declared_metrics(runs)
    by, better = (given.by, None) if given.by else read_ranking(folder)
    by = by or "val/loss"
    better = given.better or better or metrics.better_way(by)
    if better is None and len(settings) > 1:
        raise RunError(f"Say which {by} is the better one: --better=higher or --better=lower.")
    better = better or "lower"
    columns = dict.fromkeys([by, *asked, "val/loss", *metrics.columns, "fit_seconds"])
    columns = [tag for tag in columns if tag in known]
    best = best_of_each(settings, by, better)
    ranked = list(dict.fromkeys([*best, *sorted(settings, key=lambda s: s.rank(by, better))]))
    edges = edge_notes(settings, by, better)
    html, notes = render(
        [setting for setting in settings if setting in ranked[:MAX_DRAWN]],
        asked,
        title=folder.resolve().name,
        settings=settings,
        best=best,
        edges=edges,
        profiles=list(profiles(settings, by, better)),
        by=by,
        better={"higher": "highest", "lower": "lowest"}[better],
        columns=columns,
        success=success and {"text": given.success, "test": success[1]},
        tags=known,
    )
    write_text(folder / "report.html", html)
    for setting in best:
        found = [f"{tag} {with_margin(setting.estimate(tag))}" for tag in columns[:3]]
        print(f"{setting.name}: {', '.join(found)}")
    for note in (*edges, *notes):
        say("warning", note)
    say("report", str(folder / "report.html"))


def _parse(args: Sequence[str]) -> Namespace:
    parser = ArgumentParser("gaugelab report", allow_abbrev=False)
    parser.add_argument("folder", help="a run or a sweep")
    parser.add_argument(
        "--by",
        help="the tag to rank and compare by; by default the search's, or val/loss",
    )
    parser.add_argument(
        "--better", choices=("higher", "lower"), help="for a tag that does not declare it"
    )
    parser.add_argument("--tags", nargs="+", default=[], help="more columns, and their curves")
    parser.add_argument("--success", help="what counts as a success, such as 'val/accuracy>=0.9'")
    return parser.parse_args(args)
