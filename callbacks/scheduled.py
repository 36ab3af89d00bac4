"""When a callback fires, and where its results go."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure

from ..optim.isolation import isolated
from .errors import MeasurementError
from .figures import save


class ScheduledCallback(Callback, ABC):
    """Fires at step 0, on its schedule, when training ends, and once in `validate` and `test`.

    A subclass defines `measure`, and perhaps `figures`. Both run in eval mode, and whatever they
    do to the module or to the random state is undone. Keep results on the callback.

    Args:
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step: a logarithmic schedule.
        figures_every: Draw figures at multiples of this step, besides at the end.

    Attributes:
        option: Its name on the command line, such as `fisher` for `--fisher.top_k=20`.
        headlines: Lines to print when a run ends, as (label, template). A template's fields are
            tags, and a line is printed if the run logged every tag in it.
        better: Which way is better, by `fnmatch` pattern of its tags. Most tags have no better way.
        draws: Whether it draws its figures. If None, it does so in training and in no evaluation.
    """

    option: ClassVar[str | None] = None
    headlines: ClassVar[Sequence[tuple[str, str]]] = ()
    better: ClassVar[Mapping[str, Literal["higher", "lower"]]] = {}
    draws: bool | None = None

    def __init__(
        self,
        every: int | None = None,
        per_decade: int | None = None,
        figures_every: int | None = None,
    ) -> None:
        schedule = {"every": every, "per_decade": per_decade, "figures_every": figures_every}
        for name, value in schedule.items():
            if value is not None and value < 1:
                raise MeasurementError(f"{name} must be positive or null, not {value}.")
        if every is None and per_decade is None:
            per_decade = 4
        self.every, self.per_decade, self.figures_every = every, per_decade, figures_every
        self._seen = self._fired = -1  # steps

    @abstractmethod
    def measure(self, trainer: Trainer, module: LightningModule) -> Mapping[str, float]:
        """Values by tag. Called on every rank."""

    def before_figures(self, trainer: Trainer, module: LightningModule) -> None:
        """Work that only figures need, but that takes every rank."""

    def figures(self, trainer: Trainer, module: LightningModule) -> Iterator[tuple[str, Figure]]:
        """Figures by name, of the latest measurement. Called on rank zero alone."""
        return iter(())

    def on_first_batch(self, trainer: Trainer, module: LightningModule, batch: Any) -> None:
        """Called with the first batch of a run, before any measurement."""

    def is_due(self, step: int) -> bool:
        if step == 0 or any(n and step % n == 0 for n in (self.every, self.figures_every)):
            return True
        if self.per_decade is None:
            return False
        nearest = round(math.log10(step) * self.per_decade)
        return round(10 ** (nearest / self.per_decade)) == step

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._seen < 0:
            self._seen = trainer.global_step
            self.on_first_batch(trainer, pl_module, batch)
            if trainer.global_step == 0:
                self._fire(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, stepped = trainer.global_step, trainer.global_step != self._seen
        self._seen = step
        if stepped and self.is_due(step):
            draw = bool(self.figures_every and step % self.figures_every == 0)
            self._fire(trainer, pl_module, draw=draw and step != trainer.max_steps)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._seen >= 0:
            self._fire(trainer, pl_module, draw=True)
        self._seen = self._fired = -1

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.state.fn != "fit" and batch_idx == dataloader_idx == 0:
            self.on_first_batch(trainer, pl_module, batch)
            self._fire(trainer, pl_module, draw=bool(self.draws))
            self._fired = -1

    on_test_batch_start = on_validation_batch_start

    def _fire(self, trainer: Trainer, module: LightningModule, draw: bool = False) -> None:
        step = trainer.global_step
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            return  # the run has diverged, and there is nothing to measure
        with isolated(module), torch.no_grad():
            if step != self._fired:
                self._fired = step
                values = dict(self.measure(trainer, module))
                trainer.callback_metrics.update(
                    {k: torch.tensor(float(v)) for k, v in values.items()}
                )
                for logger in trainer.loggers:
                    logger.log_metrics(values, step)
            if draw and self.draws is not False:
                self.before_figures(trainer, module)
                folder = Path(trainer.log_dir or ".") / "figures"  # a collective, on every rank
                if trainer.is_global_zero:
                    for name, figure in self.figures(trainer, module):
                        publish_figure(trainer, folder, name, figure)


def publish_figure(trainer: Trainer, folder: Path, name: str, figure: Figure) -> None:
    """Write a figure as PNG and PDF, and to TensorBoard."""
    save(figure, folder / name)
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_figure(
                f"figures/{name}", figure, trainer.global_step, close=False
            )
