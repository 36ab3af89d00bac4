"""Branching beside training again from step 0, and `compare` on small and larger runs."""

import tempfile
from contextlib import chdir
from functools import partial
from itertools import count

import torch
from sizes import command
from timing import race

from gaugelab.cli import load_run

NUMBERS = count()
ENDS = []  # the folders of the runs that should all end alike


def fit(*options: str) -> None:
    ENDS.append(folder := f"run-{next(NUMBERS)}")
    command("fit", *options, "--figures=false", f"--run_dir={folder}")


def branching() -> None:
    """The schedule is constant, so that a longer run passes through a shorter one's weights."""
    clock, longer = ["-c", "clock", "--model.schedule=null"], "--trainer.max_steps=650"
    command("fit", *clock, "--trainer.max_steps=600", "--figures=false", "--run_dir=parent")
    contenders = {
        "from step 0": partial(fit, *clock, longer),
        "a branch at the checkpoint": partial(fit, "--branch_from=parent", longer),
        "a branch at step 550, replayed": partial(
            fit, "--branch_from=parent", "--branch_step=550", longer
        ),
    }
    race("`clock` to step 650, given a run of 600 steps", contenders, rounds=0)
    first, *others = (load_run(folder).model.state_dict() for folder in ENDS)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def comparing() -> None:
    contenders, brief = {}, ["--trainer.max_steps=2", "--fisher=null", "--figures=false"]
    for depth, width in ((1, 128), (4, 128), (4, 256)):
        shape = [f"--model.transformer.depth={depth}", f"--model.transformer.width={width}"]
        pair = [f"{depth}x{width}-{seed}" for seed in (0, 1)]
        for seed, folder in enumerate(pair):
            own = [f"--seed_everything={seed}", f"--run_dir={folder}"]
            command("fit", "-c", "clock", *brief, *shape, "--spectrum=null", *own)
        compare = partial(command, "compare", *pair, f"--out={depth}x{width}")
        contenders[f"depth {depth}, width {width}"] = compare
    race("`compare` on two seeds of `clock`", contenders, rounds=0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        branching()
        comparing()
