"""Ablate one prime's row at a time, without retraining."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure

from . import figures
from .errors import MeasurementError
from .measures.ablation import ablation_counts
from .protocols import Indexed, Rows, chunks, data_of, require
from .scheduled import ScheduledCallback

CHUNK = 512  # pairs at a time; every row is encoded, so more would overflow a CPU's cache


class RowAblation(ScheduledCallback):
    """Logs the fall in held-out accuracy when a row is zeroed, or swapped for another sample's.

    `ablation/factor_drop` and `ablation/other_drop` are the means over the rows that are, and are
    not, factors of the modulus. `_swap` marks the same under swapping.
    `ablation/beyond_range_accuracy` is the unablated accuracy on the test split, if there is one.

    Args:
        samples: At most this many pairs of each split are used.
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
        figures_every: Draw figures at multiples of this step, besides at the end.
    """

    option = "ablation"
    headlines = (
        (
            "ablation",
            "a factor's row costs {ablation/factor_drop:.3f}, another {ablation/other_drop:.4f}",
        ),
        ("beyond", "accuracy {ablation/beyond_range_accuracy:.2%} outside the training range"),
    )
    better: ClassVar = {
        "ablation/beyond_range_accuracy": "higher",
        "ablation/factor_drop*": "higher",
        "ablation/other_drop*": "lower",
    }

    def __init__(
        self,
        samples: int = 4096,
        every: int | None = None,
        per_decade: int | None = None,
        figures_every: int | None = None,
    ) -> None:
        super().__init__(every, per_decade, figures_every)
        if samples < 2:
            raise MeasurementError(f"samples must be 2 or more, not {samples}.")
        self.samples = samples

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(pl_module, Rows, self)
        require(data_of(trainer), Indexed, self)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        model, data = require(module, Rows, self), require(data_of(trainer), Indexed, self)
        held_out, beyond = (
            list(chunks(data, module.device, [split], CHUNK, self.samples))
            for split in ("val", "test")
        )
        counts = [ablation_counts(model.classify_rows, model.rows(x), y) for x, y in held_out]
        accuracies = torch.stack(counts).sum(0).cpu().double() / sum(len(y) for _, y in held_out)
        self._drops = accuracies[0] - accuracies[1:]

        values = {}
        if beyond:
            correct = torch.cat([module(x).argmax(-1) == y for x, y in beyond])
            values["ablation/beyond_range_accuracy"] = float(correct.double().mean())
        factors = torch.tensor(model.factor_rows)
        for suffix, drops in zip(("", "_swap"), self._drops, strict=True):
            for name, chosen in (("factor", factors), ("other", ~factors)):
                if chosen.any():
                    values[f"ablation/{name}_drop{suffix}"] = float(drops[chosen].mean())
            for name, drop in zip(model.row_names, drops.tolist(), strict=True):
                values[f"ablation/row_drop{suffix}/{name}"] = drop
        return values

    def figures(self, trainer: Trainer, module: LightningModule) -> Iterator[tuple[str, Figure]]:
        model = require(module, Rows, self)
        factors = torch.tensor([model.factor_rows] * 2)
        yield (
            "ablation",
            figures.ablation_map(self._drops, ["zeroed", "swapped"], model.row_names, factors),
        )
