"""A transformer that learns a table."""

from collections.abc import Mapping

from .sequence import SequenceClassifier

GROKKED = 0.99


class Grokking(SequenceClassifier):
    """Also logs `grok/step`: the first validation at 99% accuracy."""

    def derive(self, means: Mapping[str, float]) -> dict[str, float]:
        if self.milestones or means["accuracy"] < GROKKED:
            return {}
        self.milestones["grok/step"] = float(self.global_step)
        return dict(self.milestones)
