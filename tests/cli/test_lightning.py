"""Every `Trainer` argument and every callback of Lightning's works, or is refused by name."""

import inspect
import json
import math
import os
from pathlib import Path
from typing import Union

import lightning.pytorch.callbacks as shipped
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from marks import quick_only
from runs import fit, refusal, small, summary, weights
from test_resume import WITH_TROUBLE, assert_same_run

from gaugelab.cli import load_run
from gaugelab.cli.main import main
from gaugelab.cli.runs import supported
from gaugelab.datamodules import DataError, ModularTable
from gaugelab.lightning_modules import Grokking

TASK = "synthetic-relu"  # 101 samples in batches of 21
OFF = ["--fisher=null", "--drift=null"]
EPOCHS = ["fit", "-c", TASK, *OFF, "--data=test_identity.Unhashed", "--run_dir=run"]
EPOCHS += ["--trainer.max_steps=-1", "--trainer.max_epochs=4", "--trainer.val_check_interval=1.0"]
EPOCHS += ["--trainer.check_val_every_n_epoch=1"]


class Spy(Callback):
    """Keeps the trainer, and what held during a step."""

    def on_before_backward(self, trainer, module, loss):
        Spy.trainer, Spy.dtype, Spy.anomaly = trainer, loss.dtype, torch.is_anomaly_enabled()

    def on_validation_batch_start(self, trainer, *_):
        Spy.trainer, Spy.inference = trainer, torch.is_inference_mode_enabled()
        Spy.validations.append((trainer.global_step, trainer.sanity_checking))

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


def callback(name, **arguments):
    return f"--trainer.callbacks+={json.dumps({'class_path': name, 'init_args': arguments})}"


def steps(tag="train/loss"):
    return list(load_run("run").curves.get(tag, ()))


def evaluated(command):
    """How many of the three batches an evaluation takes."""
    Spy.validations.clear()
    main([command, "--run_dir=run"])
    return len(Spy.validations)


def differs_from_the_default():
    fit(TASK, *OFF, run_dir="default")
    return summary("run")["val/loss"] != summary("default")["val/loss"]


STOP_AT_ONCE = callback("EarlyStopping", monitor="val/loss", stopping_threshold=99)
THREE_BATCHES = "--data.samples=9000"
# By argument: a value, other options, and what must then hold.
ARGUMENTS = {
    "accelerator": ("cpu", [], lambda: Spy.trainer.strategy.root_device.type == "cpu"),
    "accumulate_grad_batches": (3, [], lambda: steps("val/loss") == [1, 2, 3, 4, 5, 6]),
    "benchmark": ("true", [], lambda: torch.backends.cudnn.benchmark),
    "callbacks": ("test_lightning.Spy", [], lambda: Spy.validations == [(3, False), (6, False)]),
    "default_root_dir": ("root", ["--run_dir=null"], lambda: summary(f"root/{TASK}/001")),
    "detect_anomaly": ("true", [], lambda: Spy.anomaly),
    "deterministic": ("true", [], torch.are_deterministic_algorithms_enabled),
    "devices": (1, [], lambda: Spy.trainer.world_size == 1),  # test_ranks.py has more
    "enable_autolog_hparams": ("false", [], lambda: not Spy.trainer.enable_autolog_hparams),
    "enable_checkpointing": ("true", [], Path("run/checkpoints/selected/step=6.ckpt").exists),
    "enable_model_summary": ("true", [], lambda: "Trainable params" in Spy.printed),
    "enable_progress_bar": ("false", [], lambda: "  step  " not in Spy.printed),
    "fast_dev_run": (2, [], lambda: Spy.trainer.global_step == 2 and not Path("run").exists()),
    "gradient_clip_algorithm": (
        "value",
        [
            "--trainer.gradient_clip_val=1e-3",
            "--model.optimizer=torch.optim.SGD",
            "--model.optimizer.weight_decay=0",
        ],
        lambda: 0 < largest_move() < 6 * 0.03 * 1e-3,
    ),
    "gradient_clip_val": (1e-9, [], differs_from_the_default),
    "inference_mode": ("false", [], lambda: evaluated("validate") and not Spy.inference),
    "limit_predict_batches": (2, [THREE_BATCHES], lambda: evaluated("predict") == 2),
    "limit_test_batches": (2, [THREE_BATCHES], lambda: evaluated("test") == 2),
    "limit_val_batches": (2, [THREE_BATCHES], lambda: len(Spy.validations) == 4),
    "log_every_n_steps": (4, [], lambda: steps() == [4, 6]),
    "logger": (
        '{"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}}',
        [],
        lambda: steps() and "val/loss" in next(Path("csv").rglob("metrics.csv")).read_text(),
    ),
    "max_epochs": (2, ["--trainer.max_steps=-1"], lambda: steps("val/loss") == [3, 6, 9, 10]),
    "max_steps": (2, [], lambda: steps() == [1, 2]),
    "max_time": ("00:00:00:00", ["--trainer.min_steps=2"], lambda: steps("val/loss") == [2]),
    "min_epochs": (1, [STOP_AT_ONCE], lambda: summary("run")["step"] == 5),
    "min_steps": (4, [STOP_AT_ONCE], lambda: summary("run")["step"] == 4),
    "num_nodes": (1, [], lambda: Spy.trainer.num_nodes == 1),  # test_ranks.py has two
    "num_sanity_val_steps": (1, [], lambda: Spy.validations[0][1] and steps("val/loss") == [3, 6]),
    "plugins": ("DoublePrecision", [], lambda: Spy.dtype == torch.float64),
    "precision": (64, [], lambda: Spy.dtype == torch.float64),
    "profiler": ("simple", [], lambda: "run_training_batch" in Spy.trainer.profiler.summary()),
    "strategy": (
        "ddp",
        [],
        lambda: summary("run")["step"] == 6 and Spy.trainer.strategy.is_distributed,
    ),
    "sync_batchnorm": ("true", [], lambda: not differs_from_the_default()),  # on one device
    "use_distributed_sampler": ("false", [], lambda: not differs_from_the_default()),
    "val_check_interval": (4, [], lambda: steps("val/loss") == [4, 6]),
}
REFUSED_ARGUMENTS = [
    "barebones=true",
    "check_val_every_n_epoch=2",
    "limit_train_batches=1",
    "limit_train_batches=0.5",
    "min_steps=7",
    "model_registry=mine",
    "overfit_batches=2",
    "plugins=AsyncCheckpointIO",
    "reload_dataloaders_every_n_epochs=1",
    "strategy=ddp_spawn",
    "val_check_interval=0.5",
]


def largest_move():
    pairs = zip(*(load_run("run", at).model.parameters() for at in (0, 6)), strict=True)
    return max((first - last).abs().max() for first, last in pairs)


@pytest.fixture(autouse=True)
def _restore_torchs_switches():
    Spy.validations = []
    yield
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(False)


def test_every_trainer_argument_has_a_case():
    refused = {case.partition("=")[0] for case in REFUSED_ARGUMENTS}
    assert {*ARGUMENTS} | refused == {*inspect.signature(Trainer).parameters}
    assert {*ARGUMENTS} == supported.ARGUMENTS_THAT_WORK


QUICK_ARGUMENTS = [
    "accumulate_grad_batches",
    "gradient_clip_val",
    "enable_checkpointing",
    "fast_dev_run",
    "logger",
    "max_epochs",
    "max_time",
    "plugins",
    "precision",
]


@pytest.mark.parametrize("name", quick_only(QUICK_ARGUMENTS, ARGUMENTS))
def test_an_argument_works(name, capsys):
    value, options, holds = ARGUMENTS[name]
    spy = "--trainer.callbacks+=test_lightning.Spy"
    main(small(TASK, *OFF, "--run_dir=run", spy, f"--trainer.{name}={value}", *options))
    Spy.printed = capsys.readouterr().out
    assert holds()


@pytest.mark.parametrize("case", REFUSED_ARGUMENTS)
def test_an_argument_is_refused_by_name(case):
    message = refusal(small(TASK, "--run_dir=run", f"--trainer.{case}"))
    assert f"trainer.{case.partition('=')[0]}" in message
    assert not Path("run").exists()


def test_what_a_later_lightning_adds_is_refused(monkeypatch):
    monkeypatch.setattr(
        supported, "ARGUMENTS_THAT_WORK", supported.ARGUMENTS_THAT_WORK - {"benchmark"}
    )
    assert "benchmark is not supported" in refusal(small(TASK, "--trainer.benchmark=true"))
    monkeypatch.delitem(supported.CALLBACKS_THAT_WORK, shipped.ModelSummary)
    assert "ModelSummary is not supported" in refusal(small(TASK, callback("ModelSummary")))


def test_max_epochs_sets_the_schedules_length_and_can_be_raised(capsys):
    options = [*OFF, "--trainer.max_steps=-1", "--trainer.accumulate_grad_batches=2"]
    assert fit(TASK, *options, "--trainer.max_epochs=2")["step"] == 5
    fit(TASK, *OFF, "--trainer.accumulate_grad_batches=2", run_dir="steps", steps=5)
    torch.testing.assert_close(weights("run"), weights("steps"), rtol=0, atol=0)
    main(["fit", "--run_dir=run"])
    assert "finished  already" in capsys.readouterr().out
    assert fit(TASK, *options, "--trainer.max_epochs=3")["step"] == 8
    assert fit(TASK, *OFF, "--trainer.max_epochs=1", run_dir="both")["step"] == 5


def test_in_python_a_stream_refuses_max_epochs():
    with pytest.raises(DataError, match="max_epochs would never be reached"):
        Trainer(max_epochs=1, logger=False).fit(Grokking(14, 3, 13), datamodule=ModularTable(13))


def test_data_with_epochs_keeps_lightnings_own_meanings():
    main([*EPOCHS, "--trainer.limit_train_batches=2", "--trainer.check_val_every_n_epoch=2"])
    assert steps("val/loss") == [4, 8]


class Writer(shipped.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        torch.save(prediction, "written.pt")


class Finetuning(shipped.BaseFinetuning):
    pass


class Saver(shipped.Checkpoint):
    def on_train_end(self, trainer, module):
        trainer.save_checkpoint("saved.ckpt")


def batch_size(batch):
    return len(batch[0])


def touch(*_):
    Path("touched").touch()


def logged(prefix):
    return any(tag.startswith(prefix) for tag in load_run("run").curves)


# By callback: its option, and what must hold after a run that was stopped, resumed and evaluated.
CALLBACKS = {
    "BasePredictionWriter": (callback("test_lightning.Writer"), Path("written.pt").exists),
    "Callback": (callback("test_lightning.Spy"), lambda: Spy.validations),
    "Checkpoint": (callback("test_lightning.Saver"), Path("saved.ckpt").exists),
    "DeviceStatsMonitor": (callback("DeviceStatsMonitor"), lambda: logged("DeviceStatsMonitor")),
    "EMAWeightAveraging": (callback("EMAWeightAveraging"), differs_from_the_default),
    "EarlyStopping": (STOP_AT_ONCE, lambda: summary("run")["step"] == 3),
    "LambdaCallback": (
        callback("LambdaCallback", on_train_end="test_lightning.touch"),
        Path("touched").exists,
    ),
    "LearningRateFinder": (
        callback("LearningRateFinder", num_training_steps=20),
        differs_from_the_default,
    ),
    "LearningRateMonitor": (callback("LearningRateMonitor"), lambda: logged("lr-DDCAdam")),
    "ModelCheckpoint": (
        callback("ModelCheckpoint", every_n_train_steps=2, save_top_k=-1),
        lambda: sorted(os.listdir("run/checkpoints/selected")) == [f"step={n}.ckpt" for n in "246"],  # noqa: PTH208
    ),
    "ModelSummary": (callback("ModelSummary"), lambda: "Trainable params" in Spy.printed),
    "ProgressBar": (callback("gaugelab.cli.runs.progress.StepBar"), lambda: "step" in Spy.printed),
    "RichModelSummary": (callback("RichModelSummary"), lambda: "Trainable params" in Spy.printed),
    "RichProgressBar": (callback("RichProgressBar"), lambda: "Epoch 0" in Spy.printed),
    "TQDMProgressBar": (callback("TQDMProgressBar"), lambda: "Epoch 0" in Spy.printed),
    "ThroughputMonitor": (
        callback("ThroughputMonitor", batch_size_fn="test_lightning.batch_size"),
        lambda: logged("train/samples"),
    ),
    "Timer": (callback("Timer", duration="00:01:00:00"), lambda: summary("run")["step"] == 6),
    "WeightAveraging": (callback("WeightAveraging"), differs_from_the_default),
}
REFUSED_CALLBACKS = [
    ("BackboneFinetuning", {}),
    ("BatchSizeFinder", {}),
    ("EMAWeightAveraging", {"update_starting_at_epoch": 0}),
    ("EarlyStopping", {"monitor": "val/loss", "check_on_train_epoch_end": True}),
    ("GradientAccumulationScheduler", {"scheduling": {"1": 2}}),
    ("LambdaCallback", {"on_train_epoch_end": "test_lightning.touch"}),
    ("LearningRateMonitor", {"logging_interval": "epoch"}),
    ("ModelCheckpoint", {"every_n_epochs": 2}),
    ("ModelCheckpoint", {"dirpath": "run/checkpoints", "save_last": True}),
    ("ModelPruning", {"pruning_fn": "l1_unstructured"}),
    ("OnExceptionCheckpoint", {"dirpath": "."}),
    ("SpikeDetection", {}),
    ("StochasticWeightAveraging", {"swa_lrs": 0.01}),
    ("Timer", {"duration": "00:00:00:01", "interval": "epoch"}),
    ("test_lightning.Finetuning", {}),
]


def test_every_callback_that_lightning_ships_has_a_case():
    refused = {name for name, _ in REFUSED_CALLBACKS} - {"test_lightning.Finetuning"}
    assert {*CALLBACKS} | refused | {"BaseFinetuning"} == {*shipped.__all__}
    assert {*CALLBACKS} == {kind.__name__ for kind in supported.CALLBACKS_THAT_WORK}


@pytest.mark.parametrize(
    "name",
    quick_only(
        ["LearningRateFinder", "ModelCheckpoint", "ProgressBar", "Timer", "WeightAveraging"],
        CALLBACKS,
    ),
)
def test_a_callback_works_through_a_resume_and_an_evaluation(name, capsys, caplog):
    option, holds = CALLBACKS[name]
    caplog.set_level("INFO")
    fit(TASK, *OFF, option, *WITH_TROUBLE, run_dir="unbroken")
    os.environ["TROUBLE"] = "signal:2"
    with pytest.raises(SystemExit, match="143"):
        fit(TASK, *OFF, option, *WITH_TROUBLE)
    found = fit(TASK, *OFF, option, *WITH_TROUBLE)
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    main(["validate", "--run_dir=run"])
    assert json.loads(Path("run/validate.json").read_text())["val/loss"] == found["val/loss"]
    main(["predict", "--run_dir=run"])
    Spy.printed = "".join([*capsys.readouterr(), caplog.text])
    assert holds()


@pytest.mark.parametrize(("name", "arguments"), REFUSED_CALLBACKS)
def test_a_callback_is_refused_by_name(name, arguments):
    message = refusal(small(TASK, "--run_dir=run", callback(name, **arguments)))
    assert name.rpartition(".")[2] in message
    assert not Path("run").exists()


def test_stochastic_weight_averaging_works_on_data_with_epochs():
    main([*EPOCHS, callback("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2)])
    start, end = (load_run("run", step).model for step in (0, None))
    x = torch.linspace(-1, 1, 24).view(12, 2)
    errors = [(model(x) - x[:, :1].abs()).square().mean() for model in (start, end)]
    assert errors[1] < 0.8 * errors[0]


def test_model_checkpoint_keeps_the_best_beside_the_runs_own_checkpoint():
    option = callback(
        "ModelCheckpoint", monitor="val/loss", mode="max", save_last=True, save_weights_only=True
    )
    os.environ["TROUBLE"] = "signal:3"  # at a validation, whose result the resumed run must know
    with pytest.raises(SystemExit, match="143"):
        fit(TASK, *OFF, option, *WITH_TROUBLE, steps=9)
    fit(TASK, *OFF, option, *WITH_TROUBLE, steps=9)
    losses = load_run("run").curves["val/loss"]
    assert max(losses, key=losses.get) == 3
    kept = sorted(Path("run/checkpoints/selected").iterdir())
    assert [path.name for path in kept] == ["last.ckpt", "step=3.ckpt"]
    main(["validate", f"--ckpt_path={kept[1]}", "--run_dir=run"])
    found = json.loads(Path("run/validate.json").read_text())
    assert (found["step"], found["val/loss"]) == (3, pytest.approx(losses[3]))
    assert "weights alone" in refusal(["fit", f"--ckpt_path={kept[1]}"])


@pytest.mark.parametrize("package", ["lightning.pytorch.cli", "torch.optim.lr_scheduler"])
def test_a_plateau_schedule_steps_at_each_validation_and_resumes(package):
    options = [*OFF, *WITH_TROUBLE, f"--model.schedule={package}.ReduceLROnPlateau"]
    options += ["--model.schedule.monitor=val/loss"] * ("lightning" in package)
    options += ["--model.schedule.patience=0", "--model.schedule.threshold=0.99"]
    fit(TASK, *options, run_dir="unbroken", steps=12)
    rates = list(load_run("unbroken").curves["train/lr"].values())
    assert rates == pytest.approx([0.03] * 6 + [0.003] * 3 + [0.0003] * 3)
    os.environ["TROUBLE"] = "signal:6"
    with pytest.raises(SystemExit, match="143"):
        fit(TASK, *options, steps=12)
    fit(TASK, *options, steps=12)
    assert_same_run("run", "unbroken")


@pytest.mark.figures
def test_the_rate_finders_run_is_a_plain_run_at_the_rate_that_it_found(capsys):
    options = [*OFF, "--spectrum=null"]
    found = fit("clock", *options, callback("LearningRateFinder", num_training_steps=30))
    rate = torch.load("run/checkpoints/last.ckpt")["lr_schedulers"][0]["base_lrs"][0]
    assert not math.isclose(rate, 1e-2)
    assert found.pop("lr_finder/suggestion") == pytest.approx(rate)
    assert f"DDCAdam(lr={rate}" in capsys.readouterr().out
    plain = fit("clock", *options, f"--model.optimizer.lr={rate}", run_dir="plain")
    assert found | {"fit_seconds": 0} == plain | {"fit_seconds": 0}
    assert Path("run/figures/lr_finder.png").exists()
    assert not list(Path("run").glob(".lr_find*"))


def test_with_weight_averaging_every_step_has_its_average_and_its_trained_weights():
    options = [*OFF, "--snapshots.every=1"]
    fit(TASK, *options, run_dir="plain")
    fit(TASK, *options, callback("EMAWeightAveraging", decay=0.5, update_starting_at_step=3))

    def head(*args, **options):
        return load_run(*args, **options).model.network[2].weight

    for step in (*range(7), None):
        trained = head("plain", step)
        if step is not None:
            average = trained if step <= 4 else (average + trained) / 2  # noqa: F821
        assert torch.equal(head("run", step, averaged=False), trained)
        torch.testing.assert_close(head("run", step), average)
    assert load_run("run").curves["val/loss"][3] == load_run("plain").curves["val/loss"][3]


def test_weight_averaging_leaves_integer_buffers_whole():
    options = [*OFF, "--ablation=null", "--model.primes=[3,5,7,47,53,59]"]
    found = fit("pfe", *options, callback("EMAWeightAveraging", decay=0.9))
    main(["validate", "--run_dir=run"])
    assert json.loads(Path("run/validate.json").read_text())["val/loss"] == found["val/loss"]


def test_one_batch_is_not_all_of_them_whatever_typing_has_cached(monkeypatch, capsys):
    hints = inspect.unwrap(Trainer.__init__).__annotations__
    monkeypatch.setitem(hints, "limit_val_batches", Union[float, int, None])  # noqa: UP007
    with pytest.raises(SystemExit):
        main(["fit", "-c", "clock", "--trainer.limit_val_batches=1", "--print_config"])
    assert "limit_val_batches: 1\n" in capsys.readouterr().out
