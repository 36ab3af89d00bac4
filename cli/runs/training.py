"""One call of `Trainer.fit`, under a run's record and its guard."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback, Trainer

from ...callbacks import ScheduledCallback
from .branches.carry_over import CarryOver
from .events import RunLogger
from .guard import Guard, Paused
from .parser import Parser
from .record import Record, RunCheckpointIO
from .trainers import training_trainer


@dataclass(frozen=True)
class Start:
    """Where training begins, and what records it.

    Attributes:
        record: Keeps the run's folder.
        checkpoint: The state to go on from; None starts at step 0.
        callbacks: They come before those of the config.
        first_logged: Whatever the folder's curves hold from this step on is void.
        settings_may_differ: Whether the checkpoint may have had other settings.
    """

    record: Record
    checkpoint: Path | None
    callbacks: Sequence[Callback]
    first_logged: int = 0
    settings_may_differ: bool = False


def train(cli: Parser, start: Start, pause_at: int | None = None) -> Trainer:
    """Train what `cli` has built: to its end, or until it has been saved at step `pause_at`."""
    record, checkpoint = start.record, start.checkpoint
    carry_over = CarryOver(cli) if checkpoint and start.settings_may_differ else None
    trainer = training_trainer(
        cli,
        record.folder,
        RunLogger(record.folder.path, start.first_logged),
        [*filter(None, [carry_over]), *start.callbacks],
        [record, Guard(record, cli.config["checkpoint_minutes"], pause_at)],
        resuming=checkpoint is not None,
    )
    if not cli.config["figures"] or pause_at is not None:
        for callback in trainer.callbacks:  # pyright: ignore[reportAttributeAccessIssue]
            if isinstance(callback, ScheduledCallback | Record):
                callback.draws = False
    trainer.strategy.checkpoint_io = RunCheckpointIO(record, carry_over and carry_over.adapt_)
    with suppress(Paused):
        trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, weights_only=True)
    return trainer
