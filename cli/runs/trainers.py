"""Lightning's `Trainer` as the config describes it, with the callbacks that a command adds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    BasePredictionWriter,
    Checkpoint,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    ProgressBar,
    WeightAveraging,
)
from lightning.pytorch.loggers import Logger

from ...datamodules import StreamDataModule
from ..errors import RunError
from ..lightning_internals import forks_or_spawns
from .adapters import EpochsAsSteps, FaithfulAverage, FoundRate, save_after_validation_
from .folder import RunFolder
from .hardware import TF32, check_world_size, usable_accelerator
from .parser import NAMED_CALLBACKS, Parser, listed
from .progress import StepBar
from .reseed import Reseed
from .supported import lightning_class

_FOR_EVALUATION = (BasePredictionWriter, Callback, LambdaCallback)


def training_trainer(
    cli: Parser,
    folder: RunFolder,
    logger: Logger | None,
    first: Sequence[Callback],
    last: Sequence[Callback] = (),
    *,
    resuming: bool = False,
) -> Trainer:
    """The trainer of `fit`. The config's loggers and callbacks go after `logger` and `first`."""
    options = cli.config_init["trainer"].as_dict()
    given = listed(options["callbacks"])
    if options["enable_checkpointing"] and not any(isinstance(c, Checkpoint) for c in given):
        given = [*given, ModelCheckpoint()]
    callbacks: list[Callback] = [Reseed(torch.initial_seed()), *_tf32(cli), *first]
    if options["enable_progress_bar"] is not False and not any(
        isinstance(callback, ProgressBar) for callback in given
    ):
        callbacks.append(StepBar())
    if isinstance(cli.datamodule, StreamDataModule):
        epochs = options["min_epochs"], options["max_epochs"]
        if any(epochs):
            callbacks.append(EpochsAsSteps(cli.datamodule, *epochs))
        options |= {"min_epochs": 0, "max_epochs": -1}  # else min_steps implies one whole epoch
    for callback in given:
        callbacks += _adapted(callback, folder, resuming)
    callbacks += [*_named(cli), *last]

    loggers = [x for x in (logger, *listed(options["logger"])) if isinstance(x, Logger)]
    return _trainer(
        options,
        callbacks=callbacks,
        default_root_dir=folder.path,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        logger=loggers if loggers and options["logger"] is not False else False,
    )


def evaluation_trainer(cli: Parser, *first: Callback, **overrides: Any) -> Trainer:
    """The trainer of the evaluations, without Lightning's callbacks for training."""
    options = cli.config_init["trainer"].as_dict()
    kept = [c for c in listed(options["callbacks"]) if lightning_class(c) in _FOR_EVALUATION]
    off = ("enable_checkpointing", "enable_progress_bar", "logger")
    callbacks = [*_tf32(cli), *first, *kept, *_named(cli)]
    return _trainer(options | overrides, callbacks=callbacks, **dict.fromkeys(off, False))


def _tf32(cli: Parser) -> list[Callback]:
    return [] if cli.config["tf32"] is None else [TF32(cli.config["tf32"])]


def _named(cli: Parser) -> list[Callback]:
    return [cli.config_init[name] for name in NAMED_CALLBACKS if cli.config_init[name] is not None]


def _adapted(callback: Callback, folder: RunFolder, resuming: bool) -> Iterator[Callback]:
    if isinstance(callback, LearningRateFinder):
        if not resuming:  # else the checkpoint holds the rate that it found
            yield from (callback, FoundRate(callback, folder))
        return
    yield callback
    if isinstance(callback, WeightAveraging):
        yield FaithfulAverage(callback)
    elif isinstance(callback, ModelCheckpoint):
        save_after_validation_(callback)
        own = folder.checkpoint.parent.resolve()
        callback.dirpath = callback.dirpath or str(own / "selected")
        callback.filename = callback.filename or "{step}"
        if Path(callback.dirpath) == own and (callback.save_last or callback.filename == "last"):
            raise RunError(
                f"ModelCheckpoint would write {folder.checkpoint}, which is the run's own. "
                "Give it another dirpath, or none."
            )


def _trainer(options: dict[str, Any], **overrides: Any) -> Trainer:
    overrides["accelerator"] = usable_accelerator(options["accelerator"])
    try:
        trainer = Trainer(**options | overrides)
    except (ImportError, ValueError) as error:  # a missing package, or a value that it refuses
        raise RunError(f"The trainer cannot be built: {error}") from error
    check_world_size(trainer)
    if forks_or_spawns(trainer):
        raise RunError(
            f"trainer.strategy={options['strategy']} is not supported: its processes cannot keep "
            "the run's record. Use ddp."
        )
    if trainer.world_size > 1 and not isinstance(options["val_check_interval"], int | float | None):
        raise RunError(
            "trainer.val_check_interval cannot be a time on several devices, whose clocks differ."
        )
    return trainer
