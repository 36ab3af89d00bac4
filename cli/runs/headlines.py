"""The metrics that a run's model and callbacks declare: which to show, and which way is better.

Any module or callback may have these two attributes. `headlines` lists `(label, template)` lines,
whose fields are tags. `better` maps `fnmatch` patterns of tags to "higher" or "lower".
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from string import Formatter
from typing import Any

from ... import callbacks, lightning_modules
from ...lightning_modules import GaugedModule

_USUAL = {"*accuracy*": "higher", "*loss*": "lower", "fit_seconds": "lower", "step": "lower"}


@dataclass(frozen=True)
class Metrics:
    """The declarations as plain data, so that a report need not import a user's classes.

    Attributes:
        columns: The tags in the model's headlines, which a report shows unasked.
        better: "higher" or "lower", by pattern. The first pattern that fits a tag decides.
    """

    columns: list[str] = field(default_factory=list)
    better: dict[str, str] = field(default_factory=dict)

    @classmethod
    def declared_by(cls, models: Iterable[object], others: Iterable[object]) -> "Metrics":
        models = list(models)
        templates = [template for model in models for _, template in _headlines(model)]
        tags = [tag for template in templates for _, tag, _, _ in Formatter().parse(template)]
        declared = [getattr(owner, "better", {}) for owner in (*models, *others)]
        return cls(
            [tag for tag in dict.fromkeys(tags) if tag and not tag.startswith("train/")],
            {pattern: way for better in declared for pattern, way in better.items()},
        )

    @classmethod
    def shipped(cls) -> "Metrics":
        """What gaugelab's own classes declare."""
        models, others = (
            [getattr(package, name) for name in package.__all__]
            for package in (lightning_modules, callbacks)
        )
        return cls.declared_by([GaugedModule, *models], others)

    def __or__(self, other: "Metrics") -> "Metrics":
        columns = list(dict.fromkeys(self.columns + other.columns))
        return Metrics(columns, self.better | other.better | self.better)

    def better_way(self, tag: str) -> str | None:
        patterns = [*self.better.items(), *_USUAL.items()]
        return next((way for pattern, way in patterns if fnmatchcase(tag, pattern)), None)


def findings(
    model: object, others: Iterable[object], summary: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Each headline whose tags the run has all logged, with their last values filled in."""
    known = {tag: value for tag, value in summary.items() if value is not None}
    lines = [*_headlines(model), *(line for x in others for line in getattr(x, "headlines", ()))]
    for label, template in dict.fromkeys(lines):
        with suppress(KeyError):
            yield label, template.format_map(known)


def _headlines(model: object) -> Iterable[tuple[str, str]]:
    return getattr(model, "headlines", GaugedModule.headlines)
