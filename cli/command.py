"""The commands that need a model: fit, validate, test, predict, gauges and prepare."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from .console import Opening, StepBar, closing_summary, quieten, say
from .cpu import tune_process
from .errors import RunError
from .events import RunLogger
from .folder import RunFolder, read_tensors, replacing, write_json
from .guard import Guard, Interrupted
from .parser import Parser, option_values
from .record import AtomicCheckpointIO, Record
from .reseed import Reseed
from .settings import flatten, refuse_changes, same_length

EVALUATIONS = ("validate", "test", "predict")
COMMANDS = ("fit", *EVALUATIONS, "gauges", "prepare")


def run_command(args: Sequence[str]) -> None:
    command, *options = args
    if command not in COMMANDS:
        raise RunError(f"{command!r} is not a command. `gaugelab --help` lists them.")
    quieten()
    tune_process()
    request = Request(command, options)
    if command == "fit":
        fit(request)
    elif command in EVALUATIONS:
        evaluate(request)
    else:
        request.cli.build()
        (gauges if command == "gauges" else prepare)(request.cli)


class Request:
    """A command line, parsed and checked against the run or the checkpoint that it names."""

    def __init__(self, command: str, options: list[str]) -> None:
        run_dir, ckpt_path = (_path(options, name) for name in ("--run_dir", "--ckpt_path"))
        configs = option_values(options, "-c", "--config")
        self.folder = RunFolder(run_dir) if run_dir else None
        self.name = Path(configs[0]).stem if configs else "run"
        self.checkpoint = ckpt_path
        saved = self.folder.read_config() if self.folder else None
        if self.folder and self.folder.checkpoint.exists() and (command == "fit" or not ckpt_path):
            if ckpt_path and ckpt_path.resolve() != self.folder.checkpoint.resolve():
                raise RunError(f"{run_dir} has its own checkpoint. Drop --ckpt_path or --run_dir.")
            self.checkpoint = self.folder.checkpoint
        self.step, ended = 0, False
        if self.checkpoint:
            contents = read_tensors(self.checkpoint)
            if "config" not in contents["gaugelab"]:
                raise RunError(f"{self.checkpoint} is a snapshot; read it with load_run.")
            self.step, ended = contents["global_step"], contents["gaugelab"]["ended"]
            saved = saved if saved and not ckpt_path else contents["gaugelab"]["config"]
        elif command in EVALUATIONS and not {"-h", "--help", "--print_config"} & {*options}:
            found = f"There is no checkpoint in {run_dir}. " if run_dir else ""
            raise RunError(
                f"{found}`{command}` needs a trained run: give --run_dir or --ckpt_path."
            )

        if saved and command in EVALUATIONS:  # on this machine's devices, not the training's
            here = ["accelerator=auto", "devices=1", "num_nodes=1", "strategy=auto"]
            options = ["-c", saved, *(f"--trainer.{option}" for option in here), *options]
        elif saved and not configs:
            options = ["-c", saved, *options]
        elif saved:  # what chance or the hardware chose stays what it was
            old = flatten(saved)
            chosen = ["seed_everything", *["trainer.precision"] * old["prefer_bf16"]]
            options = [*(f"--{name}={old[name]}" for name in chosen), *options]
        self.cli = Parser(command, options)
        if saved:
            refuse_changes(saved, self.cli.settings, training=command == "fit")
        at_limit = self.step >= self.cli.config["trainer.max_steps"] > 0
        self.finished = at_limit or bool(ended and saved and same_length(saved, self.cli.settings))


def fit(request: Request) -> None:
    cli, first = request.cli, getattr(rank_zero_only, "rank", 0) == 0
    limits = [cli.config[f"trainer.max_{unit}"] for unit in ("steps", "epochs", "time")]
    if limits[0] == 0 or limits == [-1, None, None]:
        raise RunError("Say how long to train, with a positive --trainer.max_steps.")
    if request.finished:
        if first:
            say(
                "finished",
                f"already, at step {request.step:,}. Raise --trainer.max_steps to go on.",
            )
        return
    cli.build()
    folder = request.folder or _new_folder(
        Path(cli.config["trainer.default_root_dir"] or "runs") / request.name
    )
    with folder.locked() if first else nullcontext():
        seed = cli.config["seed_everything"]
        record = Record(folder, cli.settings, None if seed is False else seed)
        guard = Guard(record, cli.config["checkpoint_minutes"])
        trainer = cli.make_trainer(
            [Reseed(torch.initial_seed()), Opening(), *_progress_bar(cli)],
            [record, guard],
            default_root_dir=folder.path,
            logger=_loggers(cli, RunLogger(folder.path, request.step + bool(request.step))),
        )
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        try:
            trainer.fit(
                cli.model,
                datamodule=cli.datamodule,
                ckpt_path=request.checkpoint,
                weights_only=True,
            )
        except Interrupted:
            if first:
                say(
                    "stopped",
                    f"at step {trainer.global_step:,}. Resume with --run_dir={folder.path}",
                )
            raise
    if first and (summary := folder.read_summary()):
        closing_summary(folder.path, summary)


def evaluate(request: Request) -> None:
    """Print the results, and keep them in the run's folder if one was named."""
    cli, folder = request.cli, request.folder
    cli.build()
    trainer = cli.make_trainer([], [], logger=False, enable_progress_bar=False)
    arguments = {
        "datamodule": cli.datamodule,
        "ckpt_path": request.checkpoint,
        "weights_only": True,
    }
    if cli.command == "predict":
        batches = trainer.predict(cli.model, **arguments)
        _save_predictions(trainer, batches, folder.path if folder else Path())
        return
    getattr(trainer, cli.command)(cli.model, verbose=False, **arguments)
    if trainer.is_global_zero:
        values = {tag: float(value) for tag, value in sorted(trainer.callback_metrics.items())}
        values["step"] = request.step
        for tag, value in values.items():
            print(f"{tag:<{max(map(len, values))}}  {value:.6g}")
        if folder:
            write_json(folder.path / f"{cli.command}.json", values)


def gauges(cli: Parser) -> None:
    if not hasattr(type(cli.model), "symmetries"):
        raise RunError(f"{type(cli.model).__name__} has no `symmetries`; call find_gauges on it.")
    print(cli.model.symmetries)


def prepare(cli: Parser) -> None:
    if cli.datamodule is not None:
        cli.datamodule.prepare_data()
    say("ready", "the data needs nothing more")


def _path(options: Sequence[str], name: str) -> Path | None:
    given = option_values(options, name)
    return Path(given[-1]).expanduser() if given and given[-1] != "null" else None


def _new_folder(parent: Path) -> RunFolder:
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) > 1:
        raise RunError(
            "Under torchrun or Slurm, give --run_dir so that all ranks share one folder."
        )
    folder = RunFolder.new(parent)
    sys.argv.append(f"--run_dir={folder.path}")  # Lightning starts the other ranks from this
    return folder


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _loggers(cli: Parser, own: RunLogger) -> list[Logger]:
    """The run's own logger, and any that the config adds."""
    chosen = cli.config_init["trainer.logger"]
    return [] if chosen is False else [own, *(x for x in _listed(chosen) if isinstance(x, Logger))]


def _progress_bar(cli: Parser) -> list[StepBar]:
    replaced = any(
        isinstance(x, ProgressBar) for x in _listed(cli.config_init["trainer.callbacks"])
    )
    return [] if replaced or cli.config["trainer.enable_progress_bar"] is False else [StepBar()]


def _save_predictions(trainer: Trainer, batches: Any, folder: Path) -> None:
    ranks = [batches]
    if trainer.world_size > 1:
        ranks = [None] * trainer.world_size
        torch.distributed.all_gather_object(ranks, batches)
    if trainer.is_global_zero:
        joined: Any = [batch for batches in ranks for batch in batches or []]
        if isinstance(joined[0], dict):
            joined = {key: torch.cat([batch[key] for batch in joined]) for key in joined[0]}
        with replacing(folder / "predictions.pt") as file:
            torch.save(joined, file)
        say("wrote", str(folder / "predictions.pt"))
