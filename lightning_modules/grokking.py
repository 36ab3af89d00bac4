"""A transformer that learns a table."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, cast

from ..optim import Gauge, Gauges
from ..optim.gauges import Rotation
from .sequence import SequenceClassifier

GROKKED = {"grok/step": 0.99, "grok/step_95": 0.95}  # the accuracy that each tag waits for


class Grokking(SequenceClassifier):
    """Also logs `grok/step`: the first validation at 99% accuracy, and `grok/step_95`."""

    headlines = (*SequenceClassifier.headlines, ("grokked", "at step {grok/step:.0f}"))
    better: ClassVar = dict.fromkeys(GROKKED, "lower")

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        passed = (tag for tag, accuracy in GROKKED.items() if means["accuracy"] >= accuracy)
        new = {tag: float(self.global_step) for tag in passed if tag not in self.milestones}
        self.milestones |= new
        return new


class ForcedRotation(Grokking):
    """A control: it treats RoPE's queries and keys as if every rotation of a head were a gauge.

    Only the torus is one, so the optimizer discards real gradient. Give it `tolerance: .inf`.
    """

    @cached_property
    def symmetries(self) -> Gauges:
        found = super().symmetries
        tori = {*found.only("rope_rotation")}
        return Gauges((_whole_head(g) if g in tori else g for g in found), self.network)


def _whole_head(torus: Gauge) -> Gauge:
    head_dim = cast(Rotation, torus.action).head_dim
    return Rotation.of(torus.blocks, head_dim, [range(head_dim)])
