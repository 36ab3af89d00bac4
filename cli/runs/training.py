"""One call of `Trainer.fit`, under a run's record and its guard."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning.pytorch import Callback, Trainer

from .branches.carry_over import CarryOver
from .events import RunLogger
from .guard import Guard, Paused
from .parser import Parser
from .record import Record, RunCheckpointIO
from .trainers import training_trainer


def train(
    cli: Parser,
    record: Record,
    checkpoint: Path | None,
    callbacks: Sequence[Callback],
    *,
    first_logged: int = 0,
    settings_may_differ: bool = False,
    pause_at: int | None = None,
) -> Trainer:
    """Train what `cli` has built, into the record's folder.

    Args:
        cli: Holds the model, the data and the trainer's options.
        record: Keeps the folder.
        checkpoint: The state to go on from; None starts at step 0.
        callbacks: They come before those of the config.
        first_logged: Whatever the folder's curves hold from this step on is void.
        settings_may_differ: Whether the checkpoint may have had other settings than `cli`.
        pause_at: A step at which to save and return.
    """
    carry_over = CarryOver(cli) if checkpoint and settings_may_differ else None
    guard = Guard(record, cli.config["checkpoint_minutes"], pause_at)
    trainer = training_trainer(
        cli,
        record.folder,
        RunLogger(record.folder.path, first_logged),
        [*filter(None, [carry_over]), *callbacks],
        [record, guard],
        resuming=checkpoint is not None,
    )
    trainer.strategy.checkpoint_io = RunCheckpointIO(record, carry_over and carry_over.adapt_)
    with suppress(Paused):
        trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, weights_only=True)
    return trainer
