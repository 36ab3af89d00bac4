"""`gaugelab figures`: draw a run's figures from its checkpoint and its curves."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ...callbacks import ScheduledCallback
from ...callbacks.figures import save, training_curves
from ..console import say
from ..errors import RunError
from ..files import read_tensors, writing
from ..lightning_internals import restore_step_
from .request import Request
from .trainers import evaluation_trainer


class _AsTrainingLeftIt(Callback):
    """An evaluation restores no step and no history, and takes an average for the weights."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = checkpoint

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        restore_step_(trainer, self._checkpoint)
        if trained := self._checkpoint.get("current_model_state"):
            pl_module.load_state_dict(trained)
        for callback in trainer.callbacks:  # pyright: ignore[reportAttributeAccessIssue]
            if isinstance(callback, ScheduledCallback):
                callback.draws = True
                if state := self._checkpoint["callbacks"].get(callback.state_key):
                    callback.load_state_dict(state)


def draw_figures(request: Request) -> None:
    """Measure once more, and write the figures that the end of training would."""
    cli, folder, checkpoint = request.cli, request.folder, request.checkpoint
    if not (folder and checkpoint == folder.checkpoint):
        raise RunError("`figures` draws a run at its last checkpoint: give --run_dir alone.")
    request.build()
    restore = _AsTrainingLeftIt(read_tensors(folder.checkpoint))
    trainer = evaluation_trainer(cli, restore, default_root_dir=folder.path, limit_val_batches=1)
    with writing(folder.figures):
        trainer.validate(
            cli.model, None, checkpoint, verbose=False, datamodule=cli.datamodule, weights_only=True
        )
        if trainer.is_global_zero:
            if curves := folder.read_curves():
                save(training_curves(curves), folder.figures / "curves")
            say("wrote", str(folder.figures))
