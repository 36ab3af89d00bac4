"""`gaugelab fit`: start a run, resume it, or say that it has finished."""

import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning.pytorch import Trainer

from ..console import say
from ..errors import RunError
from ..files import write_json
from ..lightning_internals import is_first_process
from .events import RunLogger
from .folder import RunFolder
from .guard import Guard, Interrupted
from .headlines import findings
from .record import Record, RunCheckpointIO
from .request import Request
from .supported import refuse_unsupported
from .trainers import training_trainer


def fit(request: Request) -> None:
    cli = request.cli
    if request.finished and request.saved:
        request.check_data()
        if is_first_process():
            _restore_summary(request)
            step = request.saved.step
            say("finished", f"already, at step {step:,}. Raise --trainer.max_steps to go on.")
        return
    request.build()
    refuse_unsupported(cli)
    if cli.config["trainer.fast_dev_run"]:
        with TemporaryDirectory() as scratch:
            trainer = training_trainer(cli, RunFolder(Path(scratch)), logger=None)
            trainer.fit(cli.model, datamodule=cli.datamodule)
        return

    is_new = not (request.folder and request.folder.path.exists())
    folder = request.folder or _new_folder(
        Path(cli.config["trainer.default_root_dir"] or "runs") / request.name
    )
    seed = cli.config["seed_everything"]
    record = Record(folder, cli.settings, None if seed is False else seed, Path.cwd())
    with folder.claimed(lambda: record.has_begun, is_new) if is_first_process() else nullcontext():
        trainer = _train(request, record)
    if is_first_process() and (summary := folder.read_summary()):
        say("trained", f"{summary['step']:,} steps in {summary['fit_seconds']:.1f} s")
        for label, text in findings(cli.model, trainer.callbacks, summary):  # pyright: ignore[reportAttributeAccessIssue]
            say(label, text)
        say("results", f"{folder.path} (summary.json, figures/)")
        say("curves", f"tensorboard --logdir {shlex.quote(str(folder.path))}")


def _restore_summary(request: Request) -> None:
    """Write a finished run's summary, in case a kill came between its checkpoint and that."""
    folder, saved = request.folder, request.saved
    if folder and saved and saved.summary and request.checkpoint == folder.checkpoint:
        write_json(folder.summary, saved.summary | {"finished": True})


def _train(request: Request, record: Record) -> Trainer:
    cli, step = request.cli, request.saved.step if request.saved else 0
    trainer = training_trainer(
        cli,
        record.folder,
        RunLogger(record.folder.path, step + bool(step)),
        [record, Guard(record, cli.config["checkpoint_minutes"])],
        resuming=request.saved is not None,
    )
    trainer.strategy.checkpoint_io = RunCheckpointIO(record)
    try:
        trainer.fit(
            cli.model, datamodule=cli.datamodule, ckpt_path=request.checkpoint, weights_only=True
        )
    except Interrupted:
        if is_first_process():
            resume = shlex.quote(f"--run_dir={record.folder.path}")
            say("stopped", f"at step {trainer.global_step:,}. Resume with {resume}")
        raise
    return trainer


def _new_folder(parent: Path) -> RunFolder:
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) > 1:
        raise RunError(
            "Under torchrun or Slurm, give --run_dir so that all ranks share one folder."
        )
    folder = RunFolder.new(parent)
    sys.argv.append(f"--run_dir={folder.path}")  # Lightning starts the other ranks from this
    return folder
