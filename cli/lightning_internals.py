"""Every use of a part of Lightning that its documentation does not promise.

When an upgrade of Lightning breaks gaugelab, look here first.
"""

import inspect
from typing import Any, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import rank_zero_only


def keep_counts_whole() -> None:
    """Have `limit_val_batches=1` read as one batch, and never as 1.0, which is all of them.

    A value takes the first type of its union that fits. Before Python 3.14, `typing` may return
    Lightning's `Optional[Union[int, float]]` from its cache, in another library's order.
    """
    hints = inspect.unwrap(Trainer.__init__).__annotations__
    for name, hint in hints.items():
        if set(get_args(hint)) == {int, float, type(None)}:
            hints[name] = int | float | None


def take_hyperparameters_from_(cli: LightningCLI, settings: dict[str, Any]) -> None:
    """Or Lightning would validate and write out the whole config once more, to read them back."""
    cli.config_dump = settings


def is_first_process() -> bool:
    """Whether this is rank zero, before there is a trainer to ask."""
    return getattr(rank_zero_only, "rank", 0) == 0


def forks_or_spawns(trainer: Trainer) -> bool:
    """Whether `multiprocessing` would start the ranks, and not new runs of the command."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def stop_polling_for_sigterm_(trainer: Trainer) -> None:
    """Under DDP, Lightning broadcasts that flag before every step, and waits to read it."""
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None


def batch_number(trainer: Trainer) -> int:
    """The current training batch's number, from 0, over the whole run."""
    return trainer.fit_loop.epoch_loop.total_batch_idx


def validates_after_this_batch(trainer: Trainer) -> bool:
    """Whether the interval brings a validation now. One that is timed cannot be foreseen."""
    interval = trainer.val_check_batch if trainer.enable_validation else None
    return bool(interval) and (batch_number(trainer) + 1) % interval == 0


def limit_steps(trainer: Trainer, min_steps: int | None, max_steps: int) -> None:
    """Change the limits of a trainer that has not yet made its optimizers."""
    trainer.fit_loop.epoch_loop.min_steps = min_steps
    trainer.fit_loop.epoch_loop.max_steps = max_steps


def restore_step_(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Give an evaluation the checkpoint's `global_step`, which would otherwise be 0."""
    trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])


def averaged_module(averaging: WeightAveraging) -> LightningModule:
    assert averaging._average_model is not None
    return averaging._average_model.module  # pyright: ignore[reportReturnType]


def has_begun(averaging: WeightAveraging) -> bool:
    return averaging._latest_update_step > 0


def keep_trained_weights(averaging: WeightAveraging) -> None:
    """Stop the callback from copying its average over the module when training ends."""
    vars(averaging)["on_train_end"] = lambda trainer, module: None
