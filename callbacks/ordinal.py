"""Watch a number line form."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure

from . import figures
from .measures.ordinal import by_distance, correlation, principal_components
from .protocols import Embedded, Ranked, data_of, require
from .scheduled import ScheduledCallback


class OrdinalGeometry(ScheduledCallback):
    """Logs how far the items' embeddings form a line in their hidden order.

    `ordinal/pc1_variance` is the first principal component's share, and `ordinal/rank_correlation`
    its absolute correlation with rank. `ordinal/distance_effect` is the correlation of rank
    distance with the mean logit margin at that distance; `ordinal/gap_effect`, with the mean
    distance between embeddings.

    Args:
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
        figures_every: Draw figures at multiples of this step, besides at the end.
    """

    option = "ordinal"
    headlines = (
        (
            "embedding",
            "{ordinal/pc1_variance:.1%} of its variance on a line, "
            "whose correlation with rank is {ordinal/rank_correlation:.3f}",
        ),
    )
    better: ClassVar = {
        "ordinal/pc1_variance": "higher",
        "ordinal/rank_correlation": "higher",
        "ordinal/*_effect": "higher",
    }

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(pl_module, Embedded, self)
        require(data_of(trainer), Ranked, self)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        self._ranks = ranks = require(data_of(trainer), Ranked, self).ranks
        embeddings = require(module, Embedded, self).token_embeddings()[: len(ranks)].cpu()
        self._components, self._shares = principal_components(embeddings)

        pairs = (ranks[:, None] != ranks).nonzero()
        gap = ranks[pairs[:, 0]] - ranks[pairs[:, 1]]
        logits = torch.cat([module(chunk.to(module.device)).cpu() for chunk in pairs.split(4096)])
        self._margins = by_distance((logits[:, 1] - logits[:, 0]) * gap.sign(), gap.abs())
        separations = torch.cdist(embeddings.double(), embeddings.double())[pairs.unbind(1)]
        self._gaps = by_distance(separations, gap.abs())
        distances = torch.arange(1, len(ranks))
        return {
            "ordinal/pc1_variance": float(self._shares[0]),
            "ordinal/rank_correlation": abs(correlation(self._components[:, 0], ranks)),
            "ordinal/distance_effect": correlation(self._margins, distances),
            "ordinal/gap_effect": correlation(self._gaps, distances),
        }

    def figures(self, trainer: Trainer, module: LightningModule) -> Iterator[tuple[str, Figure]]:
        yield "number_line", figures.number_line(self._components, self._shares, self._ranks)
        yield "distance_effect", figures.distance_effect(self._margins, self._gaps)
