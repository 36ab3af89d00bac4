"""Launchers and laptops, as far as one Linux machine can stand in for them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator
from runs import finish, fit, refusal, small, start, summary, weights

from gaugelab.cli.main import main
from gaugelab.cli.runs.hardware import Launch, launch
from gaugelab.cli.sweeps import local

WORKERS = ["--data.num_workers=2", "--data.rand_augment=9", "--fisher=null"]
# What Windows lacks, and what it refuses. Every new interpreter runs this first.
WINDOWS = """
import multiprocessing, os, signal
import psutil
from lightning.pytorch.trainer.connectors import signal_connector

signal_connector._IS_WINDOWS = True
signal.valid_signals = lambda: {signal.SIGINT, signal.SIGTERM}
multiprocessing.set_start_method("spawn")
multiprocessing.get_all_start_methods = lambda: ["spawn"]
for name in ("sysconf", "fork", "sched_getaffinity", "killpg", "setsid"):
    delattr(os, name)
for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU", "sigwaitinfo"):
    delattr(signal, name)

def refusing_files_in_use(function):
    def call(*paths, **keywords):
        us = psutil.Process()
        in_use = {file.path for file in (*us.open_files(), *us.memory_maps())}
        if busy := in_use & {os.path.abspath(path) for path in paths}:
            raise PermissionError(f"{busy} is in use")
        return function(*paths, **keywords)
    return call

os.replace, os.rename = map(refusing_files_in_use, (os.replace, os.rename))
"""


def at_every_start(code):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(code)
    os.environ["PYTHONPATH"] = str(Path("site").resolve())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_loader_workers_that_are_not_forked_make_the_same_batches(method):
    fit("vit-quick", *WORKERS, "--data.num_workers=0", steps=2)
    at_every_start(f"import multiprocessing; multiprocessing.set_start_method({method!r})")
    finish(start(*small("vit-quick", *WORKERS, "--run_dir=other", steps=2)))
    torch.testing.assert_close(weights("other"), weights("run"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_sweeps_runs_can_have_loader_workers():
    Path("sweep.yaml").write_text("config: vit-quick")
    main(["sweep", "sweep.yaml", "--out=out", *small("vit-quick", *WORKERS, steps=2)[3:]])
    assert summary("out/seed=0")["finished"]


@pytest.mark.slow
def test_fit_resume_and_sweep_on_windows():
    at_every_start(WINDOWS)
    os.environ["PYTHONIOENCODING"] = "cp1252"
    for steps in (3, 6):
        finish(start(*small("clock", "--run_dir=run", steps=steps), encoding="cp1252"))
    Path("sweep.yaml").write_text("config: clock\nseeds: [0, 1]")
    finish(start("sweep", "sweep.yaml", "--out=out", *small("clock")[3:], encoding="cp1252"))
    assert summary("run")["step"] == summary("out/seed=1")["step"] == 6


def test_apple_silicon_trains_on_its_cpu(monkeypatch, capsys):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert fit("clock", "--trainer.accelerator=auto")["finished"]
    assert "cpu" in capsys.readouterr().out
    for name in ("mps", "gpu"):
        assert "no float64" in refusal(small("clock", f"--trainer.accelerator={name}"))


TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
SLURM = {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_NNODES": "2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (TORCHRUN, Launch("torchrun", 8, 2)),
        (SLURM | {"SLURM_STEP_ID": "0"}, Launch("srun", 16, 2)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1"}, Launch("srun", 4, 1)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "2"} | TORCHRUN, Launch("torchrun", 8, 2)),
        (SLURM | {"ENVIRONMENT": "BATCH"}, None),
        (SLURM | {"SLURM_JOB_NAME": "bash"}, None),
    ],
)
def test_the_launcher_gives_the_worlds_size(variables, expected):
    os.environ.update(variables)
    assert launch() == expected


def test_another_number_of_devices_than_the_launchers_is_refused():
    os.environ.update(TORCHRUN | {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"})
    assert "torchrun started 8 ranks" in refusal(
        small("clock", "--run_dir=run", "--trainer.devices=1")
    )


@pytest.mark.slow
def test_torchrun_without_options_makes_one_run():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "gaugelab.cli"]
    args = small("clock", "--trainer.precision=64", "--run_dir=many")
    done = subprocess.run([*command, *args], check=True, capture_output=True, text=True)
    assert done.stdout.count("2 x cpu") == 1
    fit("clock", "--trainer.precision=64")
    torch.testing.assert_close(weights("many"), weights("run"), rtol=0, atol=1e-9)


CARD = """
import os
from lightning.pytorch import Callback

class Card(Callback):
    def on_train_start(self, trainer, module):
        print("card", os.environ["CUDA_VISIBLE_DEVICES"])
"""


@pytest.mark.slow
def test_more_jobs_than_gpus_share_them_evenly(monkeypatch):
    monkeypatch.setattr(local.torch.cuda, "device_count", lambda: 2)
    os.environ["CUDA_VISIBLE_DEVICES"] = "5,7"
    Path("cards.py").write_text(CARD)
    Path("sweep.yaml").write_text("config: synthetic-relu\nseeds: [0, 1, 2, 3]")
    options = [*small("synthetic-relu", "--fisher=null")[3:], "--trainer.callbacks+=cards.Card"]
    main(["sweep", "sweep.yaml", "--out=out", "--jobs=4", *options])
    logs = "".join(log.read_text() for log in Path("out/logs").iterdir())
    assert logs.count("card 5") == logs.count("card 7") == 2
