"""What a run prints while it trains: a few opening lines, and a bar in steps."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ...optim import DDC
from ..console import say

_BAR_METRICS = {"train/loss": "loss {:.3g}", "val/accuracy": "held out {:.1%}"}


class Opening(Callback):
    """Says what is about to be trained, and how."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        step, devices = trainer.global_step, f"{trainer.world_size} x {pl_module.device.type}"
        say("run", trainer.default_root_dir + (f", resumed at step {step:,}" if step else ""))
        size = sum(p.numel() for p in pl_module.parameters() if p.requires_grad)
        say("model", f"{type(pl_module).__name__}, {size:,} parameters, on {devices}")
        for optimizer in trainer.optimizers:
            group = optimizer.param_groups[0]  # unlike the defaults, a checkpoint restores it
            values = group | {"lr": group.get("initial_lr", group["lr"])}
            shown = [key for key in ("lr", "weight_decay", "betas") if key in values]
            settings = ", ".join(f"{key}={values[key]}" for key in shown)
            say("optimizer", f"{type(optimizer).__name__}({settings})")
            if isinstance(optimizer, DDC):
                summary = getattr(optimizer.gauges, "summary", None)
                say("gauges", summary() if summary else str(len(optimizer.gauges or ()) or "none"))


class StepBar(ProgressBar):
    """One bar for the whole run. Into a file or a pipe, a line for each tenth of it."""

    _progress: Progress | None = None
    _enabled = True

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        console, self._fetched = Console(), {}
        self._total = trainer.max_steps if trainer.max_steps > 0 else None
        self._step = trainer.global_step
        if self._enabled and console.is_terminal:
            columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
            self._progress = Progress(
                TextColumn(f"{'step':>10} "),
                *columns,
                TextColumn("{task.description}"),
                console=console,
                transient=True,
                refresh_per_second=4,
            )
            self._task = self._progress.add_task("", total=self._total, completed=self._step)
            self._progress.start()

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == self._step or not self._enabled:
            return
        self._step = trainer.global_step
        if self._progress:
            self._progress.update(self._task, completed=self._step, description=self._status())
        elif self._step % max(1, (self._total or 10_000) // 10) == 0:
            say("step", f"{self._step:,}  {self._status()}")

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None

    on_exception = on_train_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning keeps these on the device, from where no ordinary step may fetch them."""
        self._fetched = {tag: float(trainer.callback_metrics[tag]) for tag in self._logged()}

    def _logged(self) -> list[str]:
        return [tag for tag in _BAR_METRICS if tag in self.trainer.callback_metrics]

    def _status(self) -> str:
        metrics = self.trainer.callback_metrics
        values = self._fetched | {
            tag: metrics[tag] for tag in self._logged() if metrics[tag].is_cpu
        }
        return "  ".join(form.format(values[t]) for t, form in _BAR_METRICS.items() if t in values)
