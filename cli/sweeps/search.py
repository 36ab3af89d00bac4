"""A pattern search that starts from a grid, and ends where its best point has worse neighbours."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import combinations, product
from typing import Any

from ..errors import RunError
from .axes import Axis

MAX_HALVINGS = 4  # values are rounded, so a finer spacing would repeat them
NEGLIGIBLE = 2e-4  # a relative gain that is not worth following, as from a decay near zero
Rank = tuple[int, float]  # runs without a result, then the mean; less is better
Point = dict[str, Any]  # a value for each option of the grid
Positions = tuple[float, ...]  # the same, as places along their axes


@dataclass(frozen=True)
class Refinement:
    """A sweep file's `refine`.

    Attributes:
        by: The tag to rank settings by.
        better: "higher" or "lower", for a tag that does not declare it.
        halvings: How often the spacing is halved: for every option, or by option.
        diagonals: Whether the grid's own spacing is also tried in two options at once.
        max_settings: A variant's search stops at this many.
    """

    by: str = "val/loss"
    better: str | None = None
    halvings: int | Mapping[str, int] = 1
    diagonals: bool = True
    max_settings: int = 100

    def halvings_of(self, option: str) -> int:
        return self.halvings if isinstance(self.halvings, int) else self.halvings.get(option, 0)


def read_refinement(
    given: Any, grids: Sequence[Mapping[str, Sequence[Any]]], sweep: str
) -> Refinement | None:
    """`true`, or a mapping of settings, checked against the variants' `grids`."""
    if given is None or given is False:
        return None
    given, names = {} if given is True else given, [field.name for field in fields(Refinement)]
    if not (isinstance(given, dict) and given.keys() <= set(names)):
        raise RunError(f"{sweep}: `refine` must be true, or set some of {', '.join(names)}.")
    found = Refinement(**given)
    by_option = found.halvings if isinstance(found.halvings, dict) else {}
    counts = by_option.values() if by_option else [found.halvings]
    movable = {option for grid in grids for option in _Lattice(grid).axes}
    rules = {
        "needs a grid with two or more rates of some option, such as [0.01, 0.02]": movable,
        "takes a tag as `by`": isinstance(found.by, str),
        "takes higher or lower as `better`": found.better in (None, "higher", "lower"),
        "takes true or false as `diagonals`": isinstance(found.diagonals, bool),
        "takes a whole number as `max_settings`": type(found.max_settings) is int,
        f"takes `halvings` from 0 to {MAX_HALVINGS}": all(
            n in range(MAX_HALVINGS + 1) and type(n) is int for n in counts
        ),
        f"can halve only {', '.join(sorted(movable))}": by_option.keys() <= movable,
    }
    for rule in (rule for rule, holds in rules.items() if not holds):
        raise RunError(f"{sweep}: `refine` {rule}.")
    return found


def refined(
    grid: Mapping[str, Sequence[Any]], refinement: Refinement, rank: Callable[[Point], Rank]
) -> Generator[list[Point]]:
    """The rounds of points to run after the grid's own. The best point has the least `rank`.

    `rank` is asked only about the grid and earlier rounds, so equal results give equal rounds.
    """
    lattice = _Lattice(grid)
    tried = {place: rank(lattice.point(place)) for place in lattice.grid()}
    levels = max((refinement.halvings_of(option) for option in lattice.axes), default=0)
    for level in range(levels + 1):
        moving = [option for option in lattice.axes if refinement.halvings_of(option) >= level]
        widths = (1, 2) if refinement.diagonals and level == 0 else (1,)
        while True:
            groups = (group for width in widths for group in combinations(moving, width))
            # One option or pair at a time, so that the next starts from a better point.
            rounds = (_worth_trying(lattice, tried, group, 0.5**level) for group in groups)
            places = next(filter(None, rounds), [])[: max(0, refinement.max_settings - len(tried))]
            if not places:
                break
            yield [lattice.point(place) for place in places]
            tried |= {place: rank(lattice.point(place)) for place in places}


def is_barely_better(best: Rank, other: Rank) -> bool:
    """An exact tie is not: it comes of failed runs or of a coarse tag, and says nothing."""
    return (
        best < other and best[0] == other[0] and math.isclose(best[1], other[1], rel_tol=NEGLIGIBLE)
    )


def _worth_trying(
    lattice: "_Lattice", tried: Mapping[Positions, Rank], options: Sequence[str], step: float
) -> list[Positions]:
    """The best place's new neighbours, except in a direction that has stopped paying."""
    best = min(tried, key=tried.__getitem__)
    known, places = [lattice.point(place) for place in tried], []
    for place in lattice.around(best, options, step):
        behind = tuple(2 * centre - ahead for centre, ahead in zip(best, place, strict=True))
        is_flat = behind in tried and is_barely_better(tried[best], tried[behind])
        if not is_flat and lattice.point(place) not in known:
            places.append(place)
    return places


class _Lattice:
    """The grid's points and those beyond and between them."""

    def __init__(self, grid: Mapping[str, Sequence[Any]]) -> None:
        self._listed = grid
        found = ((option, Axis.of(option, values)) for option, values in grid.items())
        self.axes = {option: axis for option, axis in found if axis and axis.is_continuous}

    def grid(self) -> Iterator[Positions]:
        return product(*(range(len(values)) for values in self._listed.values()))

    def point(self, place: Positions) -> Point:
        return {
            option: self.axes[option].at(position) if option in self.axes else values[int(position)]
            for (option, values), position in zip(self._listed.items(), place, strict=True)
        }

    def around(self, place: Positions, options: Sequence[str], step: float) -> Iterator[Positions]:
        """The places that are one step from `place` in each of the `options`."""
        steps = ((-step, step) if option in options else (0,) for option in self._listed)
        for offsets in product(*steps):
            moved = tuple(map(sum, zip(place, offsets, strict=True)))
            if all(self.point(moved)[option] is not None for option in options):
                yield moved
