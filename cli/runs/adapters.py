"""Small callbacks that make one of Lightning's options mean, in a run, what it says."""

import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, WeightAveraging
from matplotlib.figure import Figure

from ...callbacks.scheduled import publish_figure
from ...datamodules import StreamDataModule
from ..console import say
from ..lightning_internals import (
    averaged_module,
    has_begun,
    keep_trained_weights,
    limit_steps,
    validates_after_this_batch,
)
from .folder import RunFolder


class EpochsAsSteps(Callback):
    """Turns `min_epochs` and `max_epochs` into the steps of that many passes over a stream."""

    def __init__(
        self, data: StreamDataModule, min_epochs: int | None, max_epochs: int | None
    ) -> None:
        self._data, self._epochs = data, (min_epochs or 0, max_epochs or -1)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        steps = self._data.batches_per_epoch() / trainer.accumulate_grad_batches
        least, most = (math.ceil(round(max(0, epochs) * steps, 6)) for epochs in self._epochs)
        most = min((limit for limit in (most, trainer.max_steps) if limit > 0), default=-1)
        least = max(least, trainer.min_steps or 0)
        limit_steps(trainer, min(least, most) if most > 0 else least, most)


class FaithfulAverage(Callback):
    """Keeps a weight average and the trained weights each what its name says.

    Left alone, Lightning's callback holds the initial weights until its first update, rounds
    integer buffers down, and copies the average over the trained weights when training ends.
    """

    def __init__(self, averaging: WeightAveraging) -> None:
        self._averaging = averaging
        keep_trained_weights(averaging)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        average = averaged_module(self._averaging)
        if not has_begun(self._averaging):
            average.load_state_dict(pl_module.state_dict())
        for averaged, current in zip(average.buffers(), pl_module.buffers(), strict=True):
            if not current.is_floating_point():
                averaged.copy_(current)


def save_after_validation_(saver: ModelCheckpoint) -> None:
    """Have a save by the step wait for that step's validation, if it has one.

    Saved before it, the checkpoint is ranked by the previous validation, and a run that goes on
    from it misses this one.
    """
    at_batch_end, at_validation_end = saver.on_train_batch_end, saver.on_validation_end
    waiting: list[tuple[Any, ...]] = []

    def on_train_batch_end(trainer: Trainer, *args: Any) -> None:
        is_last = trainer.global_step == trainer.max_steps and trainer.enable_validation
        if is_last or validates_after_this_batch(trainer):
            waiting[:] = [args]
        else:
            at_batch_end(trainer, *args)

    def on_validation_end(trainer: Trainer, module: LightningModule) -> None:
        if waiting:
            at_batch_end(trainer, *waiting.pop())
        at_validation_end(trainer, module)

    vars(saver).update(on_train_batch_end=on_train_batch_end, on_validation_end=on_validation_end)


class FoundRate(Callback):
    """Records what the rate finder suggested, and forgets what its trial run logged."""

    def __init__(self, finder: LearningRateFinder, folder: RunFolder) -> None:
        self._finder, self._folder = finder, folder

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.callback_metrics.clear()
        if (trial := self._finder.optimal_lr) is None or (rate := trial.suggestion()) is None:
            return
        trainer.callback_metrics["lr_finder/suggestion"] = torch.tensor(rate)
        for logger in trainer.loggers:
            logger.log_metrics({"lr_finder/suggestion": rate}, 0)
        if trainer.is_global_zero:
            say("finder", f"suggests a rate of {rate:.3g}")
            figure = Figure(figsize=(4.5, 3), layout="constrained")
            trial.plot(suggest=True, ax=figure.subplots())
            publish_figure(trainer, self._folder.figures, "lr_finder", figure)
