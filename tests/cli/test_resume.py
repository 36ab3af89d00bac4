"""A run that stops and goes on is the run that never stopped."""

import errno
import json
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from marks import quick_only
from runs import finish, fit, small, start, summary, weights

from gaugelab.cli import load_run
from gaugelab.cli.files import locked
from gaugelab.cli.main import main
from gaugelab.cli.runs.events import RunLogger, read_curves

FAMILIES = ("clock", "ordinal", "pfe", "jepa-cnn", "lm-quick", "vit-quick", "synthetic-relu")
OPTIMIZERS = ("DDCAdam", "DDCMuon", "DDCShampoo", "DDCKronMuon", "torch.optim.AdamW")
TWO = ["--trainer.devices=2", "--trainer.strategy=ddp"]
WITH_TROUBLE = ["--trainer.callbacks+=test_resume.Trouble"]


class Trouble(Callback):
    """Does what `TROUBLE` says, such as `signal:4`, during that step on the last rank."""

    spoil = False

    def on_train_batch_end(self, trainer, pl_module, outputs, *_):
        if self.spoil:
            outputs["loss"].fill_(torch.inf)

    def on_before_backward(self, trainer, pl_module, loss):
        what, _, step = os.environ.get("TROUBLE", "").partition(":")
        if step == str(trainer.global_step + 1) and trainer.global_rank == trainer.world_size - 1:
            del os.environ["TROUBLE"]
            if what == "signal":
                signal.raise_signal(signal.SIGTERM)
            elif what == "warning":  # Slurm warns the batch script, which must pass it on
                os.kill(int(os.environ["SCRIPT"]), signal.SIGUSR1)
                time.sleep(2)
            elif what in ("timeout", "cancel"):  # the same for submitit
                os.kill(os.getppid(), signal.SIGUSR2 if what == "timeout" else signal.SIGTERM)
                time.sleep(2)
            elif what.startswith("SIG"):
                signal.raise_signal(getattr(signal, what))
            elif what == "loss":
                self.spoil = True
            elif what == "crash":
                raise MemoryError
            else:
                next(pl_module.parameters()).data.fill_(torch.nan)


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert repr(load_run(a).curves) == repr(load_run(b).curves)  # an unreadable order is NaN
    assert summary(a) | {"fit_seconds": 0} == summary(b) | {"fit_seconds": 0}


def hardest(config, optimizer):
    random = ["--data.num_workers=1", "--data.rand_augment=9", "--model.mixup=1"]
    return [f"--model.optimizer={optimizer}", *WITH_TROUBLE, *random * ("vit" in config)]


@pytest.mark.parametrize(
    ("config", "optimizer"),
    quick_only([("clock", "DDCAdam"), ("ordinal", "DDCShampoo")], product(FAMILIES, OPTIMIZERS)),
)
def test_a_signal_saves_and_the_same_command_resumes(config, optimizer):
    options = hardest(config, optimizer)
    fit(config, *options, run_dir="unbroken", steps=13)
    for step in (4, 9):  # between validations, and at one
        os.environ["TROUBLE"] = f"signal:{step}"
        with pytest.raises(SystemExit, match="143"):
            fit(config, *options, steps=13)
        assert summary("run")["step"] == step
    fit(config, *options, steps=13)
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_every_warning_of_a_scheduler_or_a_terminal_saves(name):
    os.environ["TROUBLE"], number = f"{name}:2", getattr(signal, name)
    earlier = signal.signal(number, lambda *_: None)  # the tests may themselves be under `nohup`
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            fit("synthetic-relu", *WITH_TROUBLE, "--fisher=null")
    finally:
        signal.signal(number, earlier)
    assert summary("run")["step"] == 2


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


def test_a_run_that_stopped_early_is_finished_too(capsys):
    stop = {"monitor": "val/loss", "stopping_threshold": 99}
    option = f"--trainer.callbacks={json.dumps({'class_path': 'EarlyStopping', 'init_args': stop})}"
    for _ in range(2):
        assert fit("clock", option)["step"] == 3
    assert "finished  already" in capsys.readouterr().out


def test_curves_keep_every_point_and_follow_time_whatever_the_files_are_called():
    for name, first, value in (("9", 0, 1.0), ("10", 10_000, math.inf)):
        logger = RunLogger(Path(name), first)
        for step in range(first, 10_002):
            logger.experiment.add_scalar("x", value, step)
        logger.finalize("success")
        next(Path(name).glob("events.*")).rename(f"events.out.tfevents.0.host.1.{name}")
    assert list(read_curves(Path())["x"].values()) == [1.0] * 10_000 + [math.inf] * 2


@pytest.mark.parametrize("where", ["--run_dir=run", "--ckpt_path=run/checkpoints/last.ckpt"])
def test_a_changed_setting_is_refused_by_name(where):
    fit("clock")
    with pytest.raises(SystemExit, match=r"model.optimizer.lr was 0.01, and is now 0.1"):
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
    assert (summary("run")["step"], summary("run")["finished"]) == (6, False)


def test_two_live_runs_cannot_share_a_folder():
    with locked(Path("run")), pytest.raises(SystemExit, match="Another live run"):
        fit("clock")
    assert fit("clock")["step"] == 6


def on_two_ranks(config, *options, trouble="", code=0):
    os.environ["TROUBLE"], os.environ["PYTHONPATH"] = trouble, os.pathsep.join(sys.path)
    return finish(start(*small(config, *WITH_TROUBLE, *TWO, *options, steps=13)), code)


# One rank's part in many runs: starting Python anew for each would take four times as long.
RANK = """
import json, os, sys
import torch
from gaugelab.cli.runs.guard import Interrupted
from gaugelab.cli.main import main

for trouble, args in json.loads(sys.argv.pop()):
    os.environ["TROUBLE"], stopped = trouble, False
    try:
        main(args)
    except Interrupted:
        stopped = True
    assert stopped == bool(trouble)
    torch.distributed.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("config", FAMILIES)
def test_two_ranks_resume_under_every_optimizer(config):
    runs = [
        (trouble, small(config, *hardest(config, o), *TWO, f"--run_dir={o}/{name}", steps=13))
        for o in OPTIMIZERS
        for name, trouble in (("unbroken", ""), ("run", "signal:4"), ("run", ""))
    ]
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    job |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, json.dumps(runs)],
            env=os.environ | job | {"LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    # The ranks hear of a signal one step later.
    assert [finish(rank)[0].count("resumed at step 5") for rank in ranks] == [len(OPTIMIZERS), 0]
    for optimizer in OPTIMIZERS:
        assert_same_run(f"{optimizer}/run", f"{optimizer}/unbroken")


@pytest.mark.slow
def test_two_new_processes_resume_after_a_signal_to_the_last_one():
    on_two_ranks("clock", "--run_dir=unbroken")
    on_two_ranks("clock", "--run_dir=run", trouble="signal:4", code=143)
    on_two_ranks("clock", "--run_dir=run")
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_one_ranks_bad_loss_stops_both_and_one_device_can_take_over():
    _, errors = on_two_ranks(
        "clock", "--run_dir=run", "--checkpoint_minutes=0", trouble="loss:4", code=1
    )
    assert errors.count("\n") == errors.count("loss is not finite at step 4") == 2
    assert load_run("run").step == 3
    os.environ["TROUBLE"] = ""
    assert fit("clock", *WITH_TROUBLE, steps=13)["step"] == 13


@pytest.mark.slow
def test_the_manuals_sbatch_script_is_requeued_and_goes_on():
    """Slurm's warning reaches every process of the job, the loader's workers too."""
    manual = (Path(__file__).parents[2] / "docs/hardware.md").read_text("utf-8")
    Path("job.sh").write_text(re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.S)[1])
    options = [*WITH_TROUBLE, "--data.num_workers=1", "--fisher=null"]
    command = shlex.join([sys.executable, "-m", "gaugelab.cli", *small("vit-quick", *options)])
    Path("bin").mkdir()
    mocks = {
        "scontrol": 'echo "$@" >> requests',
        "scancel": 'kill -s "${1#--signal=}" -- "-$(cat step)"',
        "srun": f'echo $$ > step; SCRIPT=$PPID exec setsid {command} "${{@: -1}}"',
    }
    for name, body in mocks.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    job = {"SLURM_JOB_ID": "42", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "job"}
    job |= {
        "PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(sys.path),
    }
    for trouble, step in (("warning:2", 2), ("", 6)):
        subprocess.run(["bash", "job.sh"], env=os.environ | job | {"TROUBLE": trouble}, check=True)
        assert Path("requests").read_text() == "requeue 42\n"
        assert list(load_run("runs/job-42").curves["train/loss"]) == list(range(1, step + 1))
    assert not list(Path().rglob("hpc_ckpt*"))
