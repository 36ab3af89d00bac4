"""A transformer that learns a table."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from ..optim import Gauge, Gauges
from ..optim.gauges import RopeRotation, Rotation
from .sequence import SequenceClassifier

GROKKED = 0.99


class Grokking(SequenceClassifier):
    """Also logs `grok/step`: the first validation at 99% accuracy."""

    headlines = (*SequenceClassifier.headlines, ("grokked", "at step {grok/step:.0f}"))
    better: ClassVar = {"grok/step": "lower"}

    def derive(self, means: Mapping[str, float]) -> dict[str, float]:
        if self.milestones or means["accuracy"] < GROKKED:
            return {}
        self.milestones["grok/step"] = float(self.global_step)
        return dict(self.milestones)


class ForcedRotation(Grokking):
    """A control: it treats RoPE's queries and keys as if every rotation of a head were a gauge.

    Only the torus is one, so the optimizer discards real gradient. Give it `tolerance: .inf`.
    """

    @cached_property
    def symmetries(self) -> Gauges:
        return Gauges(map(_whole_head, super().symmetries), self.network)


def _whole_head(gauge: Gauge) -> Gauge:
    if not isinstance(torus := gauge.action, RopeRotation):
        return gauge
    cells = (tuple(range(torus.head_dim)),)
    return replace(gauge, action=Rotation(torus.members, torus.heads, torus.head_dim, cells))
