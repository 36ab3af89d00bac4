"""A sweep of 32 `ordinal` seeds, beside as many `gaugelab fit` commands, one a core at a time."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from timing import race

SEEDS = range(int(sys.argv[1]) if sys.argv[1:] else 32)
CORES = torch.get_num_threads()


def gaugelab(*args: str) -> None:
    command, one_thread = [sys.executable, "-m", "gaugelab.cli", *args], {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | one_thread)


def separately(out: Path) -> None:
    def one(seed: int) -> None:
        gaugelab(
            "fit", "-c", "ordinal", f"--seed_everything={seed}", f"--run_dir={out}/seed={seed}"
        )

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(one, SEEDS))


def losses(out: Path) -> list[float]:
    return [json.loads((out / f"seed={s}/summary.json").read_text())["val/loss"] for s in SEEDS]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        plan, apart, together = (Path(scratch, name) for name in ("plan.yaml", "apart", "together"))
        plan.write_text(f"config: ordinal\nseeds: {list(SEEDS)}\n")
        contenders = {
            "separate commands": lambda: separately(apart),
            "gaugelab sweep": lambda: gaugelab("sweep", str(plan), f"--out={together}"),
        }
        race(f"{len(SEEDS)} seeds of `ordinal`", contenders, rounds=0)
        assert losses(apart) == losses(together)
