"""A run that stops and goes on is the run that never stopped."""

import errno
import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from runs import fit, small, summary, weights

from gaugelab.cli import load_run
from gaugelab.cli.folder import RunFolder
from gaugelab.cli.main import main

WITH_TROUBLE = ["--trainer.callbacks+=test_resume.Trouble"]


class Trouble(Callback):
    """Does what `TROUBLE` says, such as `signal:4`, during that step."""

    def on_before_backward(self, trainer, pl_module, loss):
        what, _, step = os.environ.get("TROUBLE", "").partition(":")
        if step == str(trainer.global_step + 1):
            del os.environ["TROUBLE"]
            if what == "signal":
                signal.raise_signal(signal.SIGTERM)
            elif what == "crash":
                raise MemoryError
            else:
                next(pl_module.parameters()).data.fill_(torch.nan)


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert repr(load_run(a).curves) == repr(load_run(b).curves)  # an unreadable order is NaN
    assert summary(a) | {"fit_seconds": 0} == summary(b) | {"fit_seconds": 0}


def cases():
    quick = {
        ("clock", "DDCAdam"),
        ("jepa-cnn", "DDCMuon"),
        ("ordinal", "DDCShampoo"),
        ("vit-quick", "DDCAdam"),
    }
    for config in ("clock", "ordinal", "pfe", "jepa-cnn", "lm-quick", "vit-quick"):
        for optimizer in ("DDCAdam", "DDCMuon", "DDCShampoo", "torch.optim.AdamW"):
            marks = [] if (config, optimizer) in quick else [pytest.mark.slow]
            yield pytest.param(config, optimizer, marks=marks)


@pytest.mark.parametrize(("config", "optimizer"), list(cases()))
def test_a_signal_saves_and_the_same_command_resumes(config, optimizer):
    options = [f"--model.optimizer={optimizer}", *WITH_TROUBLE]
    options += ["--data.num_workers=1", "--data.rand_augment=9", "--model.mixup=1"] * (
        "vit" in config
    )
    fit(config, *options, run_dir="unbroken", steps=13)
    for step in (4, 9):  # between validations, and at one
        os.environ["TROUBLE"] = f"signal:{step}"
        with pytest.raises(SystemExit, match="143"):
            fit(config, *options, steps=13)
        assert summary("run")["step"] == step
    fit(config, *options, steps=13)
    assert_same_run("run", "unbroken")


def test_after_a_crash_the_folder_alone_resumes_and_no_step_is_logged_twice():
    fit("clock", *WITH_TROUBLE, run_dir="unbroken", steps=9)
    for trouble, error in (("signal:2", SystemExit), ("crash:8", MemoryError)):
        os.environ["TROUBLE"] = trouble
        with pytest.raises(error):
            fit("clock", *WITH_TROUBLE, steps=9)
    main(["fit", "--run_dir=run"])
    assert_same_run("run", "unbroken")


def test_a_finished_run_says_so_and_can_be_made_longer(capsys):
    options = ["--model.schedule=null", "--spectrum=null", "--drift.every=3", "--snapshots=null"]
    fit("clock", *options, run_dir="unbroken", steps=12)
    fit("clock", *options)
    before = Path("run/checkpoints/last.ckpt").read_bytes()
    fit("clock", *options)
    assert "finished  already" in capsys.readouterr().out
    assert Path("run/checkpoints/last.ckpt").read_bytes() == before
    main(["fit", "--run_dir=run", "--trainer.max_steps=12"])
    assert_same_run("run", "unbroken")
    assert "max_steps: 6" in Path("run/config-1.yaml").read_text()


@pytest.mark.parametrize("where", ["--run_dir=run", "--ckpt_path=run/checkpoints/last.ckpt"])
def test_a_changed_setting_is_refused_by_name(where):
    fit("clock")
    with pytest.raises(SystemExit, match=r"model.optimizer.lr was 0.005, and is now 0.1"):
        main(small("clock", where, "--model.optimizer.lr=0.1", steps=12))


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint():
    os.environ["TROUBLE"] = "nan:4"
    with pytest.raises(SystemExit, match=r"not finite after step 4.*last good checkpoint"):
        fit("clock", *WITH_TROUBLE, "--checkpoint_minutes=0")
    assert load_run("run").step == 3
    os.environ["TROUBLE"] = "nan:4"
    with pytest.raises(SystemExit, match="loss is not finite at step 5"):
        fit("clock", *WITH_TROUBLE)
    assert all(weight.isfinite().all() for weight in weights("run").values())


def test_a_full_disk_is_loud_and_leaves_the_checkpoint_whole(monkeypatch):
    fit("clock", "--snapshots=null")
    before = Path("run/checkpoints/last.ckpt").read_bytes()

    def full(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(SystemExit, match=r"Cannot write .*last.ckpt: No space left"):
        fit("clock", "--snapshots=null", steps=9)
    assert [path.read_bytes() for path in Path("run/checkpoints").iterdir()] == [before]


def test_two_live_runs_cannot_share_a_folder():
    with RunFolder(Path("run")).locked(), pytest.raises(SystemExit, match="Another live run"):
        fit("clock")
    assert fit("clock")["step"] == 6
