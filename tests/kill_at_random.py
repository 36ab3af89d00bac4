"""Kill a run with SIGKILL again and again, and check that it ends as an unbroken one does.

    python tests/kill_at_random.py [kills]

Every step is saved, so many kills land inside a save. It takes a few minutes.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from runs import fit, summary, weights

from gaugelab.cli import load_run

OPTIONS = ["--checkpoint_minutes=0", "--spectrum=null", "--trainer.enable_progress_bar=false"]
PARTIAL = Path("run/checkpoints/.last.ckpt.partial")


def train(run_dir, steps):
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    torch.set_num_threads(1)
    fit("clock", *OPTIONS, run_dir=run_dir, steps=steps)


def last_saved():
    path = Path("run/checkpoints/last.ckpt")
    return path.stat().st_mtime_ns if path.exists() else None


def main(kills=30):
    context, rng, steps = multiprocessing.get_context("forkserver"), random.Random(0), 12 * kills
    context.set_forkserver_preload(["gaugelab.cli.runs.command", "torch._dynamo"])
    during_a_save = 0
    for kill in range(kills):
        process, before = context.Process(target=train, args=("run", steps)), last_saved()
        PARTIAL.unlink(missing_ok=True)
        process.start()
        if kill % 5 == 0:  # perhaps while it is still starting
            time.sleep(rng.uniform(0, 0.8))
        else:
            while last_saved() == before:
                assert process.is_alive(), "the run did not resume"
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.1))
            while kill % 2 and not PARTIAL.exists() and process.is_alive():
                continue
        assert process.is_alive(), "the run ended before it was killed"
        process.kill()
        process.join()
        during_a_save += PARTIAL.exists()

    for run_dir in ("run", "unbroken"):
        process = context.Process(target=train, args=(run_dir, steps))
        process.start()
        process.join()
        assert process.exitcode == 0
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    assert load_run("run").curves == load_run("unbroken").curves
    assert summary("run")["step"] == steps
    assert during_a_save > 0
    print(f"{kills} kills, {during_a_save} of them during a save: weights and curves are identical")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*map(int, sys.argv[1:]))
