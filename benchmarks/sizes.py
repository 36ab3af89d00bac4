"""Commands and functions at small and large sizes. Ratios are to the first row of each table."""

import io
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import DEVICE, race

from gaugelab.callbacks import fisher_spectrum, layer_spectra
from gaugelab.cli import load_run
from gaugelab.cli.main import main
from gaugelab.cli.sweeps.index import read_runs, write_index
from gaugelab.cli.sweeps.plan import Job
from gaugelab.cli.sweeps.tables import write_tables
from gaugelab.lightning_modules.networks import Transformer, TransformerConfig
from gaugelab.optim import DDCAdam, DDCKronMuon, DDCMuon, DDCShampoo, find_gauges, param_groups

NUMBERS = count()


def command(*args: str) -> None:
    with redirect_stdout(io.StringIO()):
        main(args)


def fit(config: str, *options: str) -> Callable[[], None]:
    """Ten steps, with one validation, and each callback's first and last measurement."""
    own = {"clock": "spectrum", "ordinal": "ordinal", "pfe": "ablation"}
    rare = [
        f"--{name}={json.dumps({'every': 10, 'per_decade': None})}"
        for name in ("drift", "fisher", "snapshots", own.get(config, "drift"))
    ]
    steps = ["--trainer.max_steps=10", "--trainer.val_check_interval=10"]
    return lambda: command(
        "fit", "-c", config, *rare, *steps, *options, f"--run_dir={next(NUMBERS)}"
    )


def runs() -> None:
    fit("clock", "--data.modulus=23")()  # what is imported late
    for megabytes in (1, 1000):
        with Path(f"{megabytes}.bin").open("wb") as file:
            file.truncate(megabytes * 10**6)
    sizes = {
        ("clock", "data.modulus"): (23, 113, 367, 1009),
        ("clock --model.transformer.norm=rms", "model.transformer.depth"): (1, 5, 48),
        ("ordinal", "data.num_items"): (15, 150),
        ("pfe", "data.pairs"): (80_000, 800_000),
        ("lm-quick", "data.path"): ("1.bin", "1000.bin"),
    }
    for (config, option), values in sizes.items():
        contenders = {
            f"{option}={value}": fit(*config.split(), f"--{option}={value}") for value in values
        }
        race(f"Ten steps of `{config}`, with its measurements and figures", contenders, rounds=0)


def folders() -> None:
    command("fit", "-c", "ordinal", "--run_dir=one")
    work = {"load_run and its curves": lambda: load_run("one").curves}
    work |= {name: partial(command, name, "--run_dir=one") for name in ("validate", "predict")}
    work["report"] = partial(command, "report", "one")
    for size in (20, 200):
        out = Path(f"sweep-{size}")
        jobs = [Job({"variant": str(n % 4), "seed": str(n // 4)}, []) for n in range(size)]
        for job in jobs:
            shutil.copytree("one", out / job.name)
        write_index(out, jobs, [])
        work[f"a sweep's tables, {size} runs"] = lambda out=out: write_tables(out, read_runs(out))
        work[f"report, {size} runs"] = partial(command, "report", str(out))
    race("Reading `ordinal` runs", work, rounds=0)
    start = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    quick = {
        a: partial(start, [sys.executable, "-m", "gaugelab.cli", a])
        for a in ("configs", "--version")
    }
    race("A new process", quick, rounds=3)


def gpt2_size() -> None:
    config = TransformerConfig(12, 768, 12, norm="layer", activation="gelu", bias=True)
    model = Transformer(50_257, 1024, 50_257, config, "all").to(DEVICE)
    tokens, gauges = torch.randint(50_257, (1, 129), device=DEVICE), []

    def backward() -> None:
        model.zero_grad()
        F.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).backward()

    work = {
        "forward and backward, 128 tokens": backward,
        "find_gauges": lambda: gauges.extend(find_gauges(model, tokens[:, :8], logits=True)),
        "fisher_spectrum, top 1": partial(fisher_spectrum, model, tokens, top_k=1, trace_samples=2),
        "layer_spectra": partial(layer_spectra, model, tokens),
    }
    race("GPT-2's size, 163 million parameters", work, rounds=0)
    optimizers = {"AdamW": torch.optim.AdamW(model.parameters(), lr=1e-9)}
    for kind in (DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon):
        optimizers[kind.__name__] = kind(param_groups(model), gauges, lr=1e-9)
    race("The same, a step between refreshes", {k: o.step for k, o in optimizers.items()}, rounds=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for part in sys.argv[1:] or ("runs", "folders", "gpt2_size"):
            globals()[part]()
