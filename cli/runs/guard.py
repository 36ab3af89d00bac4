"""Decide, on all ranks together and between steps, when a run must save or stop."""

import signal
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from ..errors import RunError
from ..lightning_internals import stop_polling_for_sigterm_, validates_after_this_batch
from ..signals import stop_signals
from .late import LateRead
from .record import Record

UNCHECKED_LOSSES = 20  # on one device; several ranks exchange their news at every step
_NEVER = 2**62  # as a step


class Interrupted(SystemExit):
    """A signal stopped the run, which was saved first."""


class Paused(Exception):
    """The run has reached the step at which it was to pause, and was saved there."""


class Guard(Checkpoint):
    """Saves by the clock, saves and exits at a signal, and stops at a loss that is not finite.

    Lightning calls a `Checkpoint` last, so a save holds what every other callback did at its step.
    An ordinary step does not wait for the device: what the ranks agree on is read one step late.
    Before a save, everything is read.
    """

    def __init__(
        self, record: Record, checkpoint_minutes: float, pause_at: int | None = None
    ) -> None:
        if not checkpoint_minutes >= 0:
            raise RunError(f"checkpoint_minutes must not be negative, but is {checkpoint_minutes}.")
        self._record, self._interval = record, 60 * checkpoint_minutes
        self._pause_at = pause_at
        self._received = self._agreed = 0  # a signal's number
        self._save_due = False
        self._losses: list[tuple[int, Tensor]] = []  # unchecked ones, with their steps
        self._news: LateRead | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._saved_at = trainer.global_step, time.monotonic()
        self._received = signal.SIGTERM if trainer.received_sigterm else 0  # during start-up
        for number in stop_signals():  # Lightning puts the earlier handlers back when the fit ends
            signal.signal(number, self._receive)
        stop_polling_for_sigterm_(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self._losses.append((self._step + 1, outputs["loss"]))
        if trainer.global_step == self._step:  # gradients are still accumulating
            return
        self._step = trainer.global_step
        shared, late = trainer.world_size > 1, False
        if shared or len(self._losses) >= UNCHECKED_LOSSES:
            earlier, self._news = self._news, self._exchange(trainer)
            late = self._read(earlier)
        if not shared or not self._interval:  # then no rank has to hear of it from another
            late = self._is_late()
        if not shared:
            self._agreed = self._received
        wanted = bool(self._agreed or late) or self._step == self._pause_at
        self._save_due = wanted and self._step != trainer.max_steps
        if self._save_due or trainer.should_stop:
            earlier, self._news = self._news, None
            self._read(earlier)
            self._read(self._exchange(trainer))
        if not validates_after_this_batch(trainer):
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A step's validation goes before its save, or a resumed run would lack it."""
        self._save_if_due(trainer)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._received = number

    def _is_late(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    def _exchange(self, trainer: Trainer) -> LateRead:
        """Over all ranks: any signal, whether a save is due, and the first loss that was bad."""
        (losses, self._losses), device = (self._losses, []), trainer.strategy.root_device
        news = torch.zeros(3, dtype=torch.long, device=device)
        news[0].fill_(self._received)
        news[1].fill_(self._is_late())
        if losses:  # counted back from the end, so that one maximum serves all three
            finite = torch.stack([loss for _, loss in losses]).isfinite()
            steps = torch.stack([news.new_full((), _NEVER - step) for step, _ in losses])
            news[2] = steps.masked_fill(finite, 0).max()
        if trainer.world_size > 1:
            dist.all_reduce(news, dist.ReduceOp.MAX)
        return LateRead(news)

    def _read(self, news: LateRead | None) -> bool:
        """Take in an exchange, and say whether a save was due."""
        received, late, bad = news.values() if news else (0, 0, 0)
        if bad:
            raise RunError(f"The loss is not finite at step {_NEVER - bad}. {self._record.kept}")
        self._agreed = self._agreed or received
        return bool(late)

    def _save_if_due(self, trainer: Trainer) -> None:
        if not self._save_due:
            return
        self._record.save(trainer)
        self._save_due, self._saved_at = False, time.monotonic()
        if self._agreed:
            # Lightning kills the first process, unfinished, if another one exits with an error.
            raise Interrupted(128 + self._agreed if trainer.is_global_zero else 0)
        if self._step == self._pause_at:
            raise Paused
