"""The learning coefficient of deep linear networks, beside devinterp's SGLD and the exact value.

`python benchmarks/coefficient.py search` repeats the tuning of devinterp, on other networks.
"""

import copy
import math
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

os.environ["TQDM_DISABLE"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import timing  # noqa: F401  (the process's settings)
import torch
from datasets import Dataset
from devinterp.slt.llc import llc
from linear_networks import exact_coefficient, network, random_shape, unbalance_
from torch import Tensor, nn

from gaugelab.callbacks import learning_coefficient

# The default length of a chain was chosen with the second set in view, so a third tests it.
TUNING, FRESH, UNSEEN = range(8), range(100, 120), range(200, 220)
BATCH_SIZE, GRADIENTS = 512, 4600  # about what four chains of 1,000 steps take in all
BEST = {"sampling_method": "sgmcmc_sgld", "lr": 8e-6, "localization": 0.1, "num_chains": 1}
GRIDS = [  # with the keys of BEST
    (["sgmcmc_sgld"], [2e-6, 4e-6, 8e-6, 1.6e-5, 3.2e-5, 6.4e-5], [0.1, 10.0, 30.0], [1]),
    (["sgmcmc_sgld"], [5.7e-6, 1.13e-5], [0.1, 10.0], [1]),
    (["sgmcmc_sgld"], [8e-6], [0.0, 1.0], [1]),
    (["sgmcmc_sgld"], [8e-6], [0.1], [4]),
    (["rmsprop_sgld"], [6e-7, 1.25e-6, 2.5e-6, 5e-6, 1e-5, 2e-5], [10.0], [1]),
]

Estimator = Callable[[nn.Module, Tensor, Tensor], float]


def devinterp(model: nn.Module, inputs: Tensor, targets: Tensor, **settings: Any) -> float:
    """With two aids that it lacks: a burn-in is left out, and each sample's loss is centred."""

    def losses(model: nn.Module, rows: Tensor) -> Tensor:
        return (model(inputs[rows]) - targets[rows]).square().sum(1, keepdim=True) / 2

    numbers = torch.arange(len(inputs))
    first, n_beta = losses(model, numbers).detach(), len(inputs) / math.log(len(inputs))
    data = Dataset.from_dict({"input_ids": numbers[:, None].expand(-1, 2)}).with_format("torch")
    steps = GRADIENTS // settings["num_chains"]
    with tempfile.TemporaryDirectory() as scratch:
        trace = llc(
            model,
            data,
            {},
            n_beta=n_beta,
            loss_fn=lambda model, ids: losses(model, ids[:, 0]) - first[ids[:, 0]],
            num_draws=50,
            num_steps_bw_draws=steps // 50,
            num_init_loss_batches=1,
            batch_size=BATCH_SIZE,
            output_path=Path(scratch, "samples.zarr"),
            device="cpu",
            **settings,
        )["loss_trace"].to_numpy()
    return n_beta * float(trace[:, 2 * steps // 5 :].mean())


def ours(model: nn.Module, inputs: Tensor, targets: Tensor, **settings: Any) -> float:
    return learning_coefficient(model, inputs, targets, likelihood="gaussian", **settings).mean


def score(name: str, estimator: Estimator, seeds: Iterable[int], twins: bool = False) -> None:
    errors, gaps, seconds = [], [], 0.0
    for seed in seeds:
        widths, rank = random_shape(seed)
        model, inputs, targets = network(widths, rank, seed)
        start = time.perf_counter()
        found = estimator(unbalance_(copy.deepcopy(model), seed), inputs, targets)
        seconds += time.perf_counter() - start
        errors.append(_gap(found, exact_coefficient(widths, rank)))
        if twins:
            gaps.append(_gap(estimator(unbalance_(model, seed + 1), inputs, targets), found))
    line = f"  {name:<44}error {median(errors):6.1%}, worst {max(errors):7.1%}"
    line += f", {seconds / len(errors):4.1f} s"
    if twins:
        line += f"; twins {median(gaps):.1%} apart, worst {max(gaps):.1%}"
    print(line, flush=True)


def _gap(found: float, expected: float) -> float:
    return abs(found / expected - 1) if math.isfinite(found) and expected else math.inf


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["search"]:
        for point in (point for grid in GRIDS for point in product(*grid)):
            score(str(point), partial(devinterp, **dict(zip(BEST, point, strict=True))), TUNING)
    else:
        print(f"\nTwenty deep linear networks, in the median ({torch.get_num_threads()} threads)")
        score("devinterp, tuned", partial(devinterp, **BEST), FRESH, twins=True)
        score("ours, the same gradients", partial(ours, chains=4, steps=1000), FRESH)
        score("ours, 300 steps", partial(ours, chains=4, steps=300), FRESH)
        score("ours by default, on twenty others", ours, UNSEEN, twins=True)
