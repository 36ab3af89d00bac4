"""What a run prints: a few lines before, a bar in steps, and its findings after."""

import logging
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..optim import DDC

# Each line is printed if the run logged every tag in it.
FINDINGS = (
    ("held out", "accuracy {val/accuracy:.2%}"),
    ("loss", "{val/loss:.3g} held out, {train/loss:.3g} on the last batch"),
    ("gap", "{val/gap:.3f} nats between held-out and training text"),
    ("top-5", "accuracy {val/top5_accuracy:.2%}"),
    ("grokked", "at step {grok/step:.0f}"),
    (
        "embedding",
        "Gini {spectrum/gini_multiplicative:.2f} in the multiplicative basis, "
        "{spectrum/gini_additive:.2f} in the additive",
    ),
    (
        "circuit",
        "{spectrum/key_frequencies:.0f} key frequencies, "
        "{spectrum/tuned_fraction:.0%} of neurons tuned to one frequency",
    ),
    ("zero-shot", "accuracy {val/zero_shot_accuracy:.2%}"),
    ("rollout", "accuracy {val/rollout_accuracy:.2%}"),
    (
        "interior",
        "accuracy {val/interior_accuracy:.2%}; distant pairs peaked at {val/peak_accuracy:.2%}",
    ),
    (
        "embedding",
        "{ordinal/pc1_variance:.1%} of its variance on a line, "
        "whose correlation with rank is {ordinal/rank_correlation:.3f}",
    ),
    (
        "ablation",
        "a factor's row costs {ablation/factor_drop:.3f}, another {ablation/other_drop:.4f}",
    ),
    ("beyond", "accuracy {ablation/beyond_range_accuracy:.2%} outside the training range"),
    ("drift", "{gauge/rescale/drift:.1e} along the rescale gauge"),
    ("drift", "{gauge/norm_scale/drift:.1e} along the norm-scale gauge"),
    ("orders", "{fisher/readable_cells:.0f} of {fisher/cells:.0f} cells readable"),
    ("Fisher", "top eigenvalue {fisher/lambda_max:.3g}, trace {fisher/trace:.3g}"),
)
_BAR_METRICS = {"train/loss": "loss {:.3g}", "val/accuracy": "held out {:.1%}"}

# Lightning's banners and tips, and warnings about things that no user of ours can change.
_NOISE = (
    "All distributed processes registered",
    "GPU available",
    "Initializing distributed",
    "LOCAL_RANK",
    "Loaded model weights",
    "Restored all states",
    "Restoring states",
    "Seed set to",
    "TPU available",
    "Tip:",
    "Trainer.fit` stopped",
    "`weights_only` was not set",
)
_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"(?s).*(instantiate_classes|add_instantiator|skip_none|JSONARGPARSE_DEPRECATION_WARNINGS)",
    r"\s*Changing class_path from",
    r"Be aware that when using `ckpt_path`, callbacks",
)


def quieten() -> None:
    """Keep a healthy run's output to what concerns it."""
    for package in ("lightning", "lightning.pytorch", "lightning.fabric"):
        for handler in logging.getLogger(package).handlers:
            handler.addFilter(_is_news)
    for pattern in _WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def _is_news(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not any(text in record.getMessage() for text in _NOISE)


def say(label: str, text: str) -> None:
    print(f"{label:>10}  {text}", flush=True)


def closing_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    say("trained", f"{summary['step']:,} steps in {summary['fit_seconds']:.1f} s")
    known = {tag: value for tag, value in summary.items() if value is not None}
    for label, template in FINDINGS:
        try:
            say(label, template.format_map(known))
        except KeyError:
            continue
    say("results", f"{folder} (summary.json, figures/)")
    say("curves", f"tensorboard --logdir {shlex.quote(str(folder))}")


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
            shown = [key for key in ("lr", "weight_decay", "betas") if key in optimizer.defaults]
            settings = ", ".join(f"{key}={optimizer.defaults[key]}" for key in shown)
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
        console = Console()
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

    def _status(self) -> str:
        metrics = self.trainer.callback_metrics
        return "  ".join(
            form.format(metrics[tag]) for tag, form in _BAR_METRICS.items() if tag in metrics
        )
