"""`gaugelab compare`: two runs as functions, and as weights modulo their symmetries."""

import copy
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ...callbacks import figures
from ...callbacks.measures import comparison
from ...callbacks.measures.likelihoods import negative_log_likelihood
from ...callbacks.measures.probe import first_samples, output_of
from ...callbacks.protocols import inputs_of, likelihood_of, symmetries_of
from ...lightning_modules import GaugedModule
from ...optim import GaugeError, align, balanced_weights
from ..console import say
from ..cpu import tune_process
from ..errors import RunError
from ..files import FORMAT, write_json, writing
from ..runs.folder import RunFolder
from ..runs.load import Run, load_run
from .held_out import FEWEST_SAMPLES, common_batches

TRAINING_SAMPLES = 256


def run_compare(args: Sequence[str]) -> None:
    given, options = _parse(args)
    tune_process()
    runs = [_open(path, step, options) for path, step in zip(given.runs, given.steps, strict=True)]
    batches = common_batches(runs[0], runs[1], given.samples)
    models, inputs = [run.model for run in runs], [inputs_of(batch) for batch in batches]
    example = first_samples(inputs[0])
    likelihood, count = likelihood_of(models[0]), sum(len(batch[1]) for batch in batches)
    logits = likelihood == "categorical"

    outputs = comparison.output_differences(models[0], models[1], inputs, likelihood)
    say("compared", " and ".join(f"{run.folder} at step {run.step:,}" for run in runs))
    say("held out", f"{count:,} samples that neither was trained on")
    say("KL", f"{outputs['kl']:.3g} nats a target, and {outputs['reverse_kl']:.3g} in reverse")
    if logits:
        say("agreement", f"{outputs['agreement']:.2%} of the predictions")
    balanced = [
        balanced_weights(model, example, symmetries_of(model, example), logits=logits)
        for model in models
    ]
    layers = comparison.layer_similarities(models, balanced, inputs)
    layers = {name.removeprefix("network."): value for name, value in layers.items()}
    if layers:
        least = min(layers, key=layers.__getitem__)
        middle = median(layers.values())
        say("CKA", f"{middle:.3f} in the median layer; least in {least}, at {layers[least]:.3f}")
    results: dict[str, Any] = {
        "format": FORMAT,
        "runs": [{"folder": str(run.folder), "step": run.step} for run in runs],
        "samples": count,
        **outputs,
        "cka": layers,
    }
    weights = _compare_weights(
        models[0], models[1], example, _training_inputs(runs[0]), batches, given.points
    )

    out = Path(given.out).expanduser() if given.out else RunFolder.new(Path("runs/compare")).path
    lines = {name: found["losses"] for name, found in weights.items()}
    write_json(out / "comparison.json", results | weights)
    with writing(out):
        figures.save(figures.comparison(lines, layers), out / "comparison")
    say("results", f"{out} (comparison.json, comparison.png)")


def _compare_weights(
    first: Any, second: Any, example: Any, training: Any, batches: list[Any], points: int
) -> dict[str, dict[str, Any]]:
    """The distance, the barrier and the line's losses: `unaligned`, and `aligned`."""
    aligned, logits = copy.deepcopy(second), likelihood_of(first) == "categorical"
    try:
        if isinstance(first, GaugedModule):  # it may hold more than its network, such as an average
            example, training = first.example_input(), _network_inputs(first, training)
            aligned.network = align(
                second.network, first.network, example, logits=logits, batch=training
            )
        else:
            aligned = align(second, first, example, logits=logits, batch=training)
    except GaugeError as error:
        say("weights", f"not compared. {error}")
        return {}
    found, own_loss = {}, _loss(batches, second)
    for name, other in (("unaligned", second), ("aligned", aligned)):
        losses = comparison.losses_on_line(first, other, partial(_loss, batches), points)
        if not math.isclose(losses[-1], own_loss, rel_tol=1e-3, abs_tol=1e-5):
            say("weights", "not compared. The same weights compute other things in the two models.")
            return {}
        networks = (getattr(model, "network", model) for model in (first, other))
        distance, barrier = comparison.relative_distance(*networks), comparison.barrier(losses)
        say(name, f"distance {distance:.3g} of the weights' norm; loss barrier {barrier:.3g}")
        found[name] = {"distance": distance, "barrier": barrier, "losses": losses}
    return found


def _training_inputs(run: Run) -> Any:
    """For `align` to try the midpoint on. The barrier is measured on other samples."""
    size = run.data.size("train")
    count = min(size, TRAINING_SAMPLES, getattr(run.data, "eval_batch_size", size))
    return inputs_of(run.data.batch("train", torch.arange(count) * size // count))


def _network_inputs(module: GaugedModule, inputs: Any) -> Any:
    """What the module gives its network, such as normalised images."""
    seen = []
    with module.network.register_forward_pre_hook(lambda _, args: seen.append(args)):
        output_of(module, {}, inputs)
    return seen[0] if seen else None


@torch.no_grad()
def _loss(batches: list[Any], model: Any) -> float:
    """The module's own `val/loss`, or else the likelihood's."""

    def losses(batch: Any) -> torch.Tensor:
        if isinstance(model, GaugedModule):
            return model.score(batch)["loss"]
        output = output_of(model, {}, inputs_of(batch))
        return negative_log_likelihood(output, batch[1], likelihood_of(model))

    return float(torch.cat([losses(batch).flatten() for batch in batches]).double().mean())


def _open(given: str, step: int | None, options: list[str]) -> Run:
    """A run's folder, or one of its snapshots."""
    path = Path(given).expanduser()
    if not path.is_file():
        return load_run(path, step, *options)
    folder = RunFolder(path.resolve().parent.parent)
    steps = {folder.snapshot(step): step for step in folder.snapshot_steps()}
    if step is not None or path.resolve() not in (*steps, folder.checkpoint):
        raise RunError(f"Give a run's folder, or one of its snapshots without a step, not {path}.")
    return load_run(path.parent.parent, steps.get(path.resolve()), *options)


def _parse(args: Sequence[str]) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(
        "gaugelab compare",
        allow_abbrev=False,
        epilog="If the data has moved, say where it is with --data.path=... or --data.root=...",
    )
    parser.add_argument("runs", nargs=2, metavar="RUN", help="a run's folder, or a snapshot file")
    parser.add_argument(
        "--steps",
        nargs=2,
        type=lambda text: None if text == "last" else int(text),
        default=[None, None],
        metavar="STEP",
        help="a snapshot's step or `last`, for each run",
    )
    parser.add_argument("--out", help="where to write; by default a new folder in runs/compare")
    parser.add_argument("--samples", type=int, default=1024, help="held-out samples, at most")
    parser.add_argument("--points", type=int, default=11, help="on the line between the weights")
    given, options = parser.parse_known_args(args)
    if unknown := [option for option in options if not option.startswith("--data.")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if given.samples < FEWEST_SAMPLES or given.points < 3:
        raise RunError(f"--samples must be at least {FEWEST_SAMPLES}, and --points at least 3.")
    if given.out and Path(given.out).expanduser().is_file():
        raise RunError(f"--out must name a folder, and {given.out} is a file.")
    return given, options
