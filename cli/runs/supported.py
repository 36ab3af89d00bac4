"""Which of Lightning's `Trainer` arguments and callbacks work in a run, and why the rest do not.

Whatever Lightning ships must be listed here. What is not, as after an upgrade, is refused.
"""

from inspect import signature
from typing import Any

import lightning.pytorch.callbacks as shipped
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import CheckpointIO

from ...datamodules import StreamDataModule
from ..errors import RunError
from .parser import Parser, listed

NO_EPOCHS = "gaugelab's data is one stream of steps, without epochs"
ARGUMENTS_THAT_WORK = frozenset(
    """accelerator accumulate_grad_batches benchmark callbacks default_root_dir detect_anomaly
    deterministic devices enable_autolog_hparams enable_checkpointing enable_model_summary
    enable_progress_bar fast_dev_run gradient_clip_algorithm gradient_clip_val inference_mode
    limit_predict_batches limit_test_batches limit_val_batches log_every_n_steps logger max_epochs
    max_steps max_time min_epochs min_steps num_nodes num_sanity_val_steps plugins precision
    profiler strategy sync_batchnorm use_distributed_sampler val_check_interval""".split()  # noqa: SIM905
)
REFUSED_ARGUMENTS = {
    "barebones": "a run keeps its record; set the callbacks to null to time the bare steps",
    "model_registry": "checkpoints stay in the run's folder",
}
# These work on a data module that has epochs. On a stream, each says what to use in its place.
EPOCH_ARGUMENTS = {
    "check_val_every_n_epoch": "trainer.val_check_interval",
    "limit_train_batches": "trainer.max_steps, or a smaller data set",
    "overfit_batches": "a smaller data set",
    "reload_dataloaders_every_n_epochs": "a data module of your own",
}

# Each callback that works, with those of its arguments that wait for the end of an epoch.
CALLBACKS_THAT_WORK: dict[type[Callback], dict[str, Any]] = {
    shipped.BasePredictionWriter: {},
    shipped.Callback: {},
    shipped.Checkpoint: {},
    shipped.DeviceStatsMonitor: {},
    shipped.EMAWeightAveraging: {"update_starting_at_epoch": None},
    shipped.EarlyStopping: {"check_on_train_epoch_end": False},
    shipped.LambdaCallback: {"on_train_epoch_start": None, "on_train_epoch_end": None},
    shipped.LearningRateFinder: {},
    shipped.LearningRateMonitor: {"logging_interval": "step"},
    shipped.ModelCheckpoint: {"every_n_epochs": 0, "save_on_train_epoch_end": False},
    shipped.ModelSummary: {},
    shipped.ProgressBar: {},
    shipped.RichModelSummary: {},
    shipped.RichProgressBar: {},
    shipped.TQDMProgressBar: {},
    shipped.ThroughputMonitor: {},
    shipped.Timer: {"interval": "step"},
    shipped.WeightAveraging: {},
}
REFUSED_CALLBACKS: dict[type[Callback], str] = {
    shipped.BatchSizeFinder: "the batch size is part of the experiment, and not of the machine",
    shipped.OnExceptionCheckpoint: "a run saves itself at every signal, and resumes by --run_dir",
    shipped.SpikeDetection: "it cannot load its own state, so the run could not be resumed",
}
EPOCH_CALLBACKS: dict[type[Callback], str] = {
    shipped.BackboneFinetuning: "a callback that counts steps",
    shipped.BaseFinetuning: "a callback that counts steps",
    shipped.GradientAccumulationScheduler: "trainer.accumulate_grad_batches",
    shipped.ModelPruning: "torch.nn.utils.prune in a callback that counts steps",
    shipped.StochasticWeightAveraging: "EMAWeightAveraging or WeightAveraging",
}


def refuse_unsupported(cli: Parser) -> None:
    """Raise if a training run was asked for something that it would ignore or get wrong."""
    options = cli.config_init["trainer"].as_dict()
    on_stream = isinstance(cli.datamodule, StreamDataModule)
    _check_arguments(options, on_stream)
    _check_limits(options)
    given = listed(cli.config["trainer.callbacks"])
    for callback, config in zip(listed(options["callbacks"]), given, strict=True):
        _check_callback(callback, config.as_dict().get("init_args", {}), options, on_stream)


def lightning_class(callback: Callback) -> type[Callback]:
    """The callback's own class if Lightning ships it, or else the nearest such base."""
    return next(base for base in type(callback).__mro__ if base.__module__.startswith("lightning."))


def _check_arguments(options: dict[str, Any], on_stream: bool) -> None:
    for name, parameter in signature(Trainer).parameters.items():
        value = options[name]
        if name in ARGUMENTS_THAT_WORK or value is None or value == parameter.default:
            continue
        if name not in EPOCH_ARGUMENTS:
            reason = REFUSED_ARGUMENTS.get(name, "gaugelab has not been tested with it")
            raise RunError(f"trainer.{name} is not supported: {reason}.")
        if on_stream and not (name == "limit_train_batches" and repr(value) == "1.0"):
            raise RunError(
                f"trainer.{name} is not supported: {NO_EPOCHS}. Use {EPOCH_ARGUMENTS[name]}."
            )
    interval = options["val_check_interval"]
    by_epoch = options["check_val_every_n_epoch"] and interval is None
    if on_stream and (by_epoch or (isinstance(interval, float) and interval <= 1)):
        raise RunError(
            f"trainer.{'check_val_every_n_epoch' if by_epoch else 'val_check_interval'} cannot "
            f"count epochs: {NO_EPOCHS}. Give trainer.val_check_interval a number of batches."
        )
    if any(isinstance(plugin, CheckpointIO) for plugin in listed(options["plugins"])):
        raise RunError("trainer.plugins cannot hold a CheckpointIO: a run writes its own files.")


def _check_limits(options: dict[str, Any]) -> None:
    steps, epochs = options["max_steps"], options["max_epochs"]
    timed = options["max_time"] or any(
        isinstance(callback, shipped.Timer) for callback in listed(options["callbacks"])
    )
    endless = steps == -1 and epochs is None and not (timed or options["fast_dev_run"])
    if endless or 0 in (steps, epochs):
        raise RunError(
            "Say how long to train, with a positive --trainer.max_steps or --trainer.max_epochs."
        )
    if (options["min_steps"] or 0) > steps > 0:
        raise RunError(f"trainer.min_steps is beyond trainer.max_steps, {steps}.")


def _check_callback(
    callback: Callback, arguments: dict[str, Any], options: dict[str, Any], on_stream: bool
) -> None:
    kind, name = lightning_class(callback), type(callback).__name__
    if kind in EPOCH_CALLBACKS:
        if on_stream:
            raise RunError(f"{name} is not supported: {NO_EPOCHS}. Use {EPOCH_CALLBACKS[kind]}.")
        if kind is shipped.StochasticWeightAveraging and options["max_steps"] != -1:
            raise RunError(f"{name} counts epochs: set trainer.max_epochs, and max_steps to -1.")
        return
    if kind not in CALLBACKS_THAT_WORK:
        reason = REFUSED_CALLBACKS.get(kind, "gaugelab has not been tested with it")
        raise RunError(f"{name} is not supported: {reason}.")
    for argument, harmless in CALLBACKS_THAT_WORK[kind].items():
        if on_stream and arguments.get(argument) not in (None, harmless):
            raise RunError(f"{name}'s {argument} is not supported: {NO_EPOCHS}.")
    at_validations = kind is shipped.EarlyStopping or (
        kind is shipped.ModelCheckpoint
        and not (arguments.get("every_n_train_steps") or arguments.get("train_time_interval"))
    )
    if on_stream and at_validations and options["limit_val_batches"] == 0:
        raise RunError(f"{name} acts at validations, and trainer.limit_val_batches is 0.")
