"""What every model family shares: the optimizer's wiring, the loss's reduction, the metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..optim import DDC, KINDS, DDCAdam, Gauges, Kind, WarmupDecay, find_gauges, param_groups
from .compiling import compile_step_, compiled_score
from .dict_batches import IGNORED, accepted_keywords, is_causal_language_model, logits_and_labels
from .errors import ModelError
from .hyperparameters import constructor_arguments
from .means import Means, Scores, count_of, mean_of
from .optimizers import build_optimizer
from .shares import batch_weight, relative_count

_SHARDING = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)


class GaugedModule(LightningModule, ABC):
    """A network trained with any optimizer, and with its gauges if that is a DDC one.

    A subclass sets `self.network` and defines `example_input`. Unless it overrides `score`, it is
    a classifier of batches `(inputs, targets)`, or of dicts of the network's keywords and `labels`.

    Args:
        optimizer: Builds the optimizer from parameter groups; `DDCAdam` if not given.
        schedule: Builds a learning-rate schedule, which advances every step. `ReduceLROnPlateau`
            advances at every validation, by its `monitor` or else by `val/loss`.
        gauges: The kinds of gauge for a DDC optimizer to use. None of them is its plain base.
        decay_vectors: Whether weight decay also reaches gains and biases.
        loss_dtype: The precision of the softmax. In float32 it saturates once the training set is
            memorised, which changes when grokking happens.
        compile: Whether to train the network through `torch.compile`. With `step`, the loss and a
            DDC optimizer are compiled too, and one GPU replays the passes as CUDA graphs.
        embedding_lr_factor: Multiplies the rate of embeddings and heads, under any optimizer.

    Attributes:
        headlines: Lines to print when a run ends, as (label, template). A template's fields are
            tags, which are also the columns of a report.
        better: Which way is better, by `fnmatch` pattern of its tags. A loss and an accuracy need
            no entry.
        lr: If set, as Lightning's rate finder does, it replaces the optimizer's own rate.
    """

    headlines: ClassVar[Sequence[tuple[str, str]]] = (
        ("held out", "accuracy {val/accuracy:.2%}"),
        ("loss", "{val/loss:.3g} held out, {train/loss:.3g} on the last batch"),
    )
    better: ClassVar[Mapping[str, Literal["higher", "lower"]]] = {}
    lr: float | None = None

    network: Any  # an `nn.Module`; each subclass says which
    likelihood: Literal["categorical", "gaussian"] = "categorical"  # of what `forward` returns

    def __init__(
        self,
        optimizer: OptimizerCallable | None = None,
        schedule: LRSchedulerCallable | None = None,
        gauges: Sequence[Kind] = KINDS,
        decay_vectors: bool = False,
        loss_dtype: Literal["float32", "float64"] = "float32",
        compile: bool | Literal["step"] = False,
        embedding_lr_factor: float = 1.0,
    ) -> None:
        super().__init__()
        if not 0 <= embedding_lr_factor < math.inf:
            raise ModelError(f"embedding_lr_factor must be at least 0, not {embedding_lr_factor}.")
        self.save_hyperparameters(logger=False)
        self._optimizer, self._schedule = optimizer or DDCAdam, schedule
        self._kinds, self._decay_vectors = gauges, decay_vectors
        self._loss_dtype: torch.dtype = getattr(torch, loss_dtype)
        self._compile, self._embedding_lr_factor = compile, embedding_lr_factor
        self._training_means, self._evaluation_means = Means(), Means()
        self._configured_lr: float | None = None
        self._step_to_log: int | None = None
        self._compiled_score: Callable[[Any], Scores] | None = None
        self.milestones: dict[str, float] = {}  # kept in checkpoints, for `derived_metrics`

    @abstractmethod
    def example_input(self) -> Any:
        """A small input, on the module's device, from which to find the gauges."""

    def forward(self, *inputs: Tensor, **keywords: Any) -> Any:
        return self.network(*inputs, **accepted_keywords(self.network, keywords))

    def score(self, batch: Any) -> Scores:
        """Each sample's `loss`, and whatever else is to be averaged and logged."""
        if isinstance(batch, Mapping):
            scores = self._score_every_label(batch)
            counted = scores.pop("counted")
            return {name: values[counted] for name, values in scores.items()}
        inputs, targets, *_ = batch
        return self.classify(self(inputs), targets)

    def train_score(self, batch: Any) -> Scores:
        """`score`, where training needs less or other things than evaluation."""
        if isinstance(batch, Mapping) and self._scores_are_ours():
            return self._score_every_label(batch)
        return self.score(batch)

    def upcast_logits(self, logits: Tensor) -> Tensor:
        """`logits` in the loss's precision, or better."""
        return logits.to(torch.promote_types(logits.dtype, self._loss_dtype))

    def classify(self, logits: Tensor, targets: Tensor) -> Scores:
        return {
            "loss": F.cross_entropy(self.upcast_logits(logits), targets, reduction="none"),
            "accuracy": logits.argmax(-1) == targets,
        }

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """More values to log, by full tag, after each validation in training."""
        return {}

    @cached_property
    def shifts_labels(self) -> bool:
        """Whether position t predicts a dict batch's label t + 1."""
        return is_causal_language_model(self.network)

    @cached_property
    def symmetries(self) -> Gauges:
        """Every gauge that the network has, whichever of them the optimizer uses."""
        logits = self.likelihood == "categorical"
        return find_gauges(self.network, self.example_input(), logits=logits)

    def setup(self, stage: str) -> None:
        if isinstance(strategy := self.trainer.strategy, _SHARDING):
            raise ModelError(
                f"{type(strategy).__name__} shards parameters, which the optimizers and the "
                "callbacks do not support. Use --trainer.strategy=ddp."
            )
        if self._compile is True and stage == "fit":
            self.network.compile()

    def teardown(self, stage: str) -> None:
        self._compiled_score = None  # it cannot be copied or pickled

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = param_groups(self.network, decay_vectors=self._decay_vectors)
        optimizer = build_optimizer(self._optimizer, groups)
        self._configured_lr = self.lr
        for group in optimizer.param_groups:
            if self.lr is not None:
                group["lr"] = self.lr
            if group.get("role") == "embedding" and self._embedding_lr_factor != 1:
                group["lr"] = group["lr"] * self._embedding_lr_factor
        if isinstance(optimizer, DDC):
            if set(self._kinds) == set(KINDS):  # the default takes a user's own kinds too
                optimizer.gauges = self.symmetries
            else:
                optimizer.gauges = self.symmetries.only(*self._kinds) if self._kinds else []
            optimizer.share_work = self.trainer.world_size > 1
            if self._compile == "step":
                compile_step_(optimizer)
            if clip := self.trainer.gradient_clip_val:
                if self.trainer.gradient_clip_algorithm == "value":
                    raise ModelError("Clipping by value breaks every gauge; clip by norm.")
                if optimizer.max_grad_norm not in (None, clip):
                    raise ModelError("Set gradient_clip_val or max_grad_norm, not both.")
                optimizer.max_grad_norm = clip
        elif self.trainer.gradient_clip_val:
            # A fused optimizer would unscale by itself, too late for Lightning to clip.
            vars(optimizer)["_step_supports_amp_scaling"] = False
        if self._schedule is None:
            return optimizer
        scheduler = self._schedule(optimizer)
        if isinstance(scheduler, ReduceLROnPlateau):
            if self.trainer.limit_val_batches == 0:
                raise ModelError("ReduceLROnPlateau needs validation, and limit_val_batches is 0.")
            # Lightning wants an interval and a monitor, but `_log_evaluation` is what steps it.
            config = {"scheduler": scheduler, "interval": "epoch", "monitor": _monitor(scheduler)}
            return {"optimizer": optimizer, "lr_scheduler": config}  # pyright: ignore[reportReturnType]
        if isinstance(scheduler, WarmupDecay) and scheduler.total_steps is None:
            steps = self.trainer.max_steps
            scheduler.total_steps = (
                steps if steps > 0 else int(self.trainer.estimated_stepping_batches)
            )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def on_fit_start(self) -> None:
        if self.lr != self._configured_lr:  # the rate finder has just run
            self.trainer.strategy.setup_optimizers(self.trainer)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not isinstance(optimizer, DDC):  # those clip by themselves, in the frame
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        trainer = self.trainer
        weight, shared = None, trainer.world_size > 1
        if shared and self._scores_are_ours():
            weight = batch_weight(trainer, batch, self.shifts_labels)
        if self._compile == "step" and self._compiled_score is None:
            self._compiled_score = compiled_score(trainer, self.train_score)
        scores = (self._compiled_score or self.train_score)(batch)
        # `ModelCheckpoint` would name its files after the step of the latest validation.
        trainer.callback_metrics.pop("step", None)
        step = trainer.global_step + 1
        last = step == trainer.max_steps
        logged = last or step % trainer.log_every_n_steps == 0  # pyright: ignore[reportAttributeAccessIssue]
        if logged:
            self._training_means.add(scores)
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            # Lightning validates before it stops, so the last weights are always evaluated.
            trainer.should_stop |= last
            self._step_to_log = step if logged else None
        if shared and weight is None:
            weight = relative_count(count_of(scores, "loss"))
        loss = mean_of(scores, "loss")
        return loss if weight is None else loss * weight

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Logs afterwards, so that no collective and no wait lies between the two passes."""
        super().backward(loss, *args, **kwargs)
        if (step := self._step_to_log) is not None:
            self._step_to_log = None
            self._log_training(step)

    def validation_step(self, batch: Any) -> None:
        self._evaluation_means.add(self.score(batch))

    def test_step(self, batch: Any) -> None:
        self._evaluation_means.add(self.score(batch))

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        if isinstance(batch, Mapping):
            logits, labels = logits_and_labels(self, batch, self.shifts_labels)
            return {"targets": labels, "predictions": logits.argmax(-1)}
        inputs, targets, *_ = batch
        return {"inputs": inputs, "targets": targets, "predictions": self(inputs).argmax(-1)}

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Before a fit, Lightning drops from `hparams` whatever it cannot pickle.
        arguments = {**self.hparams_initial, **self.hparams}
        checkpoint["hyper_parameters"] = constructor_arguments(type(self), arguments)
        checkpoint["milestones"] = self.milestones

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.milestones = checkpoint["milestones"]

    def _score_every_label(self, batch: Mapping[str, Any]) -> Scores:
        """With a mask of those that count: to select them, the host would wait for the device."""
        logits, labels = logits_and_labels(self, batch, self.shifts_labels)
        labels = labels.flatten()
        return self.classify(logits.flatten(0, -2), labels) | {"counted": labels != IGNORED}

    def _scores_are_ours(self) -> bool:
        """Then the batch tells how many losses there will be. A user's `score` may drop some."""
        return all(f.__module__.startswith("gaugelab.") for f in (self.score, self.train_score))

    @torch.no_grad()
    def _log_training(self, step: int) -> None:
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        norm = torch.nn.utils.get_total_norm(self.network.parameters())
        on_device = isinstance(rate, Tensor) and rate.device == norm.device
        beside = {"lr": rate if on_device else norm.new_full((), float(rate), dtype=torch.float64)}
        means = self._training_means.take(self.trainer.world_size > 1, beside | {"norm": norm})
        values = {"weights/norm": means.pop("norm")} | {f"train/{n}": x for n, x in means.items()}
        # Not through `self.log`, which writes after a checkpoint of this step may have been saved.
        self.trainer.callback_metrics.update({k: torch.tensor(v) for k, v in values.items()})
        for logger in self.loggers:
            logger.log_metrics(values, step)

    def _log_evaluation(self, stage: str) -> None:
        means = self._evaluation_means.take(self.trainer.world_size > 1)
        values = {f"{stage}/{name}": mean for name, mean in means.items()}
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            values |= self.derived_metrics(means)
            self._step_plateau(values)
        # Every rank has the same values already. Lightning takes `step` as the x axis.
        values["step"] = float(self.global_step)
        self.log_dict(values, sync_dist=True, reduce_fx="max")

    def _step_plateau(self, values: Mapping[str, float]) -> None:
        """Lightning would step it once an epoch, or after the step's checkpoint was saved."""
        if isinstance(scheduler := self.lr_schedulers(), ReduceLROnPlateau):
            known = {**self.trainer.callback_metrics, **values}
            if (tag := _monitor(scheduler)) not in known:
                raise ModelError(
                    f"ReduceLROnPlateau monitors {tag}, which is not among {', '.join(values)}."
                )
            scheduler.step(known[tag])


def _monitor(scheduler: ReduceLROnPlateau) -> str:
    return getattr(scheduler, "monitor", "val/loss")
