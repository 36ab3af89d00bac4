"""Give a branch the curves and the snapshots that it shares with its parent."""

import shutil

from lightning.pytorch import Callback, LightningModule, Trainer

from ...files import replacing
from ..events import RunLogger
from ..record import Record
from .parent import Parent


class SharedPast(Callback):
    """Copies them when training starts, so that the branch's folder is whole without the parent.

    Args:
        parent: The run to copy from.
        record: The branch's.
        is_over: Whether the branch must end where it starts, as its parent did.
    """

    def __init__(self, parent: Parent, record: Record, is_over: bool) -> None:
        self._parent, self._record, self._is_over, self._copied = parent, record, is_over, False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = self._is_over

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._copied = True
        if not trainer.is_global_zero:
            return
        source, target, last = self._parent.folder, self._record.folder, self._parent.step
        shutil.rmtree(target.replay.path, ignore_errors=True)
        for step in (step for step in source.snapshot_steps() if step <= last):
            with source.snapshot(step).open("rb") as old, replacing(target.snapshot(step)) as new:
                shutil.copyfileobj(old, new)
        if isinstance(logger := trainer.logger, RunLogger):
            curves = source.read_curves()
            for step in sorted({step for curve in curves.values() for step in curve}):
                if step <= last:
                    values = {tag: curve[step] for tag, curve in curves.items() if step in curve}
                    logger.log_metrics(values, step)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A branch at its parent's last step has no steps to take, and so gets no other hook."""
        if not self._copied:
            self._record.on_train_start(trainer, pl_module)
            self.on_train_start(trainer, pl_module)
            self._record.on_train_end(trainer, pl_module)
