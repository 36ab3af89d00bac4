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
from ..lightning_internals import validates_after_this_batch
from .record import Record

# Ctrl-C, a scheduler's stop, and Slurm's warning before one.
SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
UNCHECKED_LOSSES = 20


class Interrupted(SystemExit):
    """A signal stopped the run, which was saved first."""


class Paused(Exception):
    """The run has reached the step at which it was to pause, and was saved there."""


class Guard(Checkpoint):
    """Saves by the clock, saves and exits at a signal, and stops at a loss that is not finite.

    Lightning calls a `Checkpoint` last, so a save holds what every other callback did at its step.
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

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._saved_at = trainer.global_step, time.monotonic()
        self._received = signal.SIGTERM if trainer.received_sigterm else 0  # during start-up
        for number in SIGNALS:  # Lightning puts the earlier handlers back when the fit ends
            signal.signal(number, self._receive)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self._losses.append((self._step + 1, outputs["loss"]))
        if trainer.global_step == self._step:  # gradients are still accumulating
            return
        self._step = trainer.global_step
        wishes = [self._received, int(time.monotonic() - self._saved_at >= self._interval)]
        self._agreed, late = _largest(trainer, wishes)
        wanted = bool(self._agreed or late) or self._step == self._pause_at
        self._save_due = wanted and self._step != trainer.max_steps
        # Reading a loss waits for the device, so they are read only now and then.
        if self._save_due or trainer.should_stop or len(self._losses) >= UNCHECKED_LOSSES:
            self._check_losses(trainer)
        if not validates_after_this_batch(trainer):
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A step's validation goes before its save, or a resumed run would lack it."""
        self._save_if_due(trainer)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._received = number

    def _check_losses(self, trainer: Trainer) -> None:
        losses, self._losses = self._losses, []
        finite = torch.stack([loss for _, loss in losses]).isfinite().tolist() if losses else []
        ages = [
            self._step + 1 - step for (step, _), ok in zip(losses, finite, strict=True) if not ok
        ]
        if age := _largest(trainer, [max(ages, default=0)])[0]:
            raise RunError(
                f"The loss is not finite at step {self._step + 1 - age}. {self._record.kept}"
            )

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


def _largest(trainer: Trainer, values: list[int]) -> list[int]:
    """Each value's maximum over the ranks."""
    if trainer.world_size == 1:
        return values
    shared = torch.tensor(values, device=trainer.strategy.root_device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()
