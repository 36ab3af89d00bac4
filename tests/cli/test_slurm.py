"""Sweeps through submitit, against mocks of Slurm's commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from runs import small, summary

from gaugelab.cli.main import main

# `sbatch` starts the array at once, and runs each task until it is no longer requeued.
MOCKS = {
    "sbatch": """
        cat "$1" >> submitted
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        export SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_JOB_NAME=job
        export SLURM_JOB_NUM_NODES=1 SLURM_JOB_NODELIST=localhost SLURM_JOB_ID=7
        for task in $(seq 0 ${last:-0}); do
            [ -n "$last" ] && export SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task
            touch again
            while rm again; do bash "$1"; unset TROUBLE; done
        done >> slurm.log 2>&1 &
        echo Submitted batch job 7""",
    "srun": 'while [[ $1 == --* ]]; do [ $1 = --unbuffered ] || shift; shift; done; exec "$@"',
    "scontrol": 'echo "$@" >> requests; touch again',
    "sacct": "echo 'JobID|State|NodeList'",
}


def sweep(*settings):
    Path("sweep.yaml").write_text("config: synthetic-relu\ngrid: {model.width: [8, 0]}\n")
    options = [*small("synthetic-relu")[3:], "--trainer.callbacks+=test_resume.Trouble"]
    main(["sweep", "sweep.yaml", "--out=out", "--slurm", *settings, *options, "--fisher=null"])


@pytest.fixture
def slurm():
    Path("bin").mkdir()
    for name, body in MOCKS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    os.environ["PATH"] = f"{Path('bin').resolve()}:{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = ":".join(sys.path)


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_an_array_is_requeued_at_its_time_limit_and_finished_runs_are_not_submitted(capsys):
    os.environ["TROUBLE"] = "timeout:2"
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        sweep("partition=gpu", "time=240")
    assert "FAILED: width must be positive" in capsys.readouterr().out
    assert Path("requests").read_text() == "requeue 7_0\n"
    assert "resumed at step 2" in Path("out/logs/width=8,seed=0.log").read_text()
    assert summary("out/width=8,seed=0")["step"] == 6
    for line in ("--partition=gpu", "--time=240", "--array=0-1"):
        assert f"#SBATCH {line}" in Path("submitted").read_text()

    del os.environ["TROUBLE"]
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        sweep()
    assert Path("submitted").read_text().count("--array") == 1


@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize(("setting", "cause"), [("qso=a", "qso"), ("time=4:00:00", "minutes")])
def test_a_bad_setting_is_named(setting, cause):
    with pytest.raises(SystemExit, match=cause):
        sweep(setting)


@pytest.mark.slow
def test_a_task_that_gets_sigterm_has_its_run_saved_before_it_dies():
    options = small("synthetic-relu", "--trainer.callbacks+=test_resume.Trouble", "--run_dir=run")
    task = f"Task({options[1:]}, Path('log'))()"
    code = f"from pathlib import Path; from gaugelab.cli.sweeps.slurm import Task; {task}"
    variables = os.environ | {"TROUBLE": "cancel:2", "PYTHONPATH": ":".join(sys.path)}
    assert subprocess.run([sys.executable, "-c", code], env=variables).returncode == -signal.SIGTERM
    assert summary("run")["step"] == 2
