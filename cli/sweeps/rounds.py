"""The rounds of a sweep that refines its grid: each variant's search, fed with its results."""

from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

from ..errors import RunError
from .index import SweepRun
from .plan import Job, Plan, Variant
from .search import Point, Rank, Refinement, refined
from .study import Setting, best_of_each, check_logged, declared_metrics, edge_notes, read_study


def further_rounds(plan: Plan, out: Path) -> Iterator[list[Job]]:
    """The runs to add after the grid's. Each round must have ended before the next is asked for."""
    if (refinement := plan.refinement) is None:
        return
    better = _better_way(refinement, _read(plan.jobs, out), out)

    def rank(variant: Variant, point: Point) -> Rank:
        return Setting({}, _read(plan.jobs_at(variant, point), out)).rank(refinement.by, better)

    searches = [refined(v.grid, refinement, partial(rank, v)) for v in plan.variants]
    for rounds in zip_longest(*searches, fillvalue=[]):
        points = ((v, p) for v, points in zip(plan.variants, rounds, strict=True) for p in points)
        yield [job for variant, point in points for job in plan.jobs_at(variant, point)]


def outcomes(plan: Plan, out: Path) -> Iterator[tuple[str, str]]:
    """Labelled lines on where each variant's search ended."""
    if (refinement := plan.refinement) is None:
        return
    settings, by = read_study(out), refinement.by
    better = _better_way(refinement, [run for setting in settings for run in setting.runs], out)
    for setting in best_of_each(settings, by, better):
        found = setting.estimate(by)
        yield "best", f"{setting.name}: {by} {f'{found.mean:.4g}' if found else 'was not logged'}"
    for note in edge_notes(settings, by, better):
        yield "warning", note


def _read(jobs: list[Job], out: Path) -> list[SweepRun]:
    return [SweepRun.read(out / job.name, job.labels) for job in jobs]


def _better_way(refinement: Refinement, runs: list[SweepRun], out: Path) -> str:
    check_logged(refinement.by, runs, out)
    if better := refinement.better or declared_metrics(runs).better_way(refinement.by):
        return better
    raise RunError(f"Say which {refinement.by} is the better one: give `refine` a `better`.")
