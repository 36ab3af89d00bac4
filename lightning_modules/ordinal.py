"""A transformer that compares two items."""

from collections.abc import Mapping
from typing import Any

from .base import Scores
from .sequence import SequenceClassifier


class Ordinal(SequenceClassifier):
    """Also logs accuracy on interior pairs, and the peak of both: generalisation may not last."""

    headlines = (
        *SequenceClassifier.headlines,
        (
            "interior",
            "accuracy {val/interior_accuracy:.2%}; distant pairs peaked at {val/peak_accuracy:.2%}",
        ),
    )

    def score(self, batch: Any) -> Scores:
        scores = super().score(batch)
        return scores | {"interior_accuracy": scores["accuracy"][batch[2]]}

    def train_score(self, batch: Any) -> Scores:
        return super().score(batch)

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        for name in ("accuracy", "interior_accuracy"):
            tag = f"val/peak_{name}"
            self.milestones[tag] = max(means[name], self.milestones.get(tag, 0.0))
        return dict(self.milestones)
