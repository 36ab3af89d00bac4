"""Fit a saved state to changed settings. Restored as it is, it would bring the old ones back."""

import warnings
from inspect import signature
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ....datamodules import StreamDataModule
from ...console import say
from ..identity import Identity, is_within
from ..parser import Parser
from ..saved import Saved

# A group's entries that are settings, besides those in its optimizer's signature.
_SETTINGS = {"lr", "weight_decay", "betas", "eps", "momentum"}
_SCHEDULE_SETTINGS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_SAME_MOMENTS = {("AdamW", "DDCAdam")}  # besides any optimizer's own
_PARENTS_OWN = ("ModelCheckpoint", "Timer")  # the states that hold its files and its clock


class CarryOver(Callback):
    """Restores what training has gathered, and keeps the settings of the new run.

    A schedule goes on from the saved step as if it had always had its new settings.
    """

    def __init__(self, cli: Parser) -> None:
        self._cli = cli

    def adapt_(self, checkpoint: dict[str, Any]) -> None:
        """Change a checkpoint that Lightning has just read."""
        self._checkpoint = checkpoint
        self._old = self._cli.updated(Saved.from_contents(checkpoint).identity)
        self._new = Identity(self._cli.settings)
        self._changed = self._old.changes(self._new)
        states = checkpoint.get("callbacks", {})
        for key in [key for key in states if any(name in key for name in _PARENTS_OWN)]:
            del states[key]
        if isinstance(data := self._cli.datamodule, StreamDataModule):
            state = checkpoint[type(data).__qualname__] = data.state_dict()
            if self._old.data and "seed_everything" not in self._changed:
                state["order_seed"] = self._old.data["order_seed"]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        averages = any(isinstance(c, WeightAveraging) for c in trainer.callbacks)  # pyright: ignore[reportAttributeAccessIssue]
        if "current_model_state" in checkpoint and not averages:
            pl_module.load_state_dict(checkpoint["current_model_state"])
        found = checkpoint["gaugelab"]["values"].get("lr_finder/suggestion")
        if found is not None and "model.optimizer.lr" not in self._changed:
            vars(pl_module)["lr"] = found

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizers now exist, and Lightning is about to restore them."""
        if not any(is_within(name, {"model"}) for name in self._changed):
            return
        checkpoint, on_plateau = self._checkpoint, False
        saved_schedules, checkpoint["lr_schedulers"] = checkpoint["lr_schedulers"], []
        for index, config in enumerate(trainer.lr_scheduler_configs):
            saved = saved_schedules[index] if index < len(saved_schedules) else {}
            if not isinstance(config.scheduler, ReduceLROnPlateau):
                done = checkpoint["global_step" if config.interval == "step" else "epoch"]
                _advance(config.scheduler, done // config.frequency)
            elif on_plateau := "num_bad_epochs" in saved:
                vars(config.scheduler).update({key: saved[key] for key in _PLATEAU_PROGRESS})
        rates = ("model.optimizer.lr", "model.embedding_lr_factor")
        keep_rate = on_plateau and not any(name in self._changed for name in rates)

        saved_optimizers = checkpoint["optimizer_states"]
        if self._has_same_moments(trainer.optimizers, saved_optimizers):
            for optimizer, saved in zip(trainer.optimizers, saved_optimizers, strict=True):
                self._take_new_settings_(saved["param_groups"], optimizer, keep_rate)
        else:
            checkpoint["optimizer_states"] = []
            if trainer.is_global_zero:
                say("state", "the new optimizer cannot use the old one's, and starts afresh")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        del self._checkpoint  # as large as the model and its optimizer

    def _has_same_moments(self, optimizers: list[Optimizer], saved: list[dict[str, Any]]) -> bool:
        old, new = (
            str(identity.options.get("model.optimizer") or "DDCAdam").rpartition(".")[2]
            for identity in (self._old, self._new)
        )
        sizes = [[len(group["params"]) for group in state["param_groups"]] for state in saved]
        own = [[len(group["params"]) for group in each.param_groups] for each in optimizers]
        return (old == new or (old, new) in _SAME_MOMENTS) and sizes == own

    def _take_new_settings_(
        self, saved: list[dict[str, Any]], optimizer: Optimizer, keep_rate: bool
    ) -> None:
        """Some optimizers also keep running values in their groups, which must stay."""
        names = {*signature(type(optimizer).__init__).parameters, *_SETTINGS, *_SCHEDULE_SETTINGS}
        names |= {name.rpartition(".")[2] for name in self._changed}
        names -= {"params", *["lr"] * keep_rate}
        for group, new in zip(saved, optimizer.param_groups, strict=True):
            for name in _SCHEDULE_SETTINGS - new.keys():
                group.pop(name, None)
            group |= {name: value for name, value in new.items() if name in names}


def _advance(scheduler: Any, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(steps):
            scheduler.step()
