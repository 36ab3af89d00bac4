"""`gaugelab fit`: start a run, branch it from another, resume it, or say that it has finished."""

import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from ..console import say
from ..errors import RunError
from ..files import write_json
from ..lightning_internals import is_first_process
from .branches.start import start_branch
from .folder import RunFolder
from .guard import Interrupted
from .hardware import launch
from .headlines import findings
from .progress import Opening
from .record import Record
from .request import Request
from .supported import refuse_unsupported
from .trainers import training_trainer
from .training import Start, train
from .weights import start_from_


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
    if cli.config["weights_from"] and not request.saved:
        start_from_(cli.model, Path(cli.config["weights_from"]).expanduser())
    if cli.config["trainer.fast_dev_run"]:
        with TemporaryDirectory() as scratch:
            trainer = training_trainer(cli, RunFolder(Path(scratch)), None, [Opening()])
            trainer.fit(cli.model, datamodule=cli.datamodule)
        return

    is_new = not (request.folder and request.folder.path.exists())
    folder = request.folder or _new_folder(
        Path(cli.config["trainer.default_root_dir"] or "runs") / request.name
    )
    start: Start | None = None

    def has_begun() -> bool:
        return start is not None and start.record.has_begun

    with folder.claimed(has_begun, is_new) if is_first_process() else nullcontext():
        parent = request.parent
        start = start_branch(cli, parent, folder) if parent else _start_or_resume(request, folder)
        try:
            trainer = train(cli, start)
        except Interrupted:
            if is_first_process():
                resume = shlex.quote(f"--run_dir={folder.path}")
                say("stopped", f"at step {folder.read_summary()['step']:,}. Resume with {resume}")
            raise
    if is_first_process() and (summary := folder.read_summary()):
        say("trained", f"{summary['step']:,} steps in {summary['fit_seconds']:.1f} s")
        for label, text in findings(cli.model, trainer.callbacks, summary):  # pyright: ignore[reportAttributeAccessIssue]
            say(label, text)
        say("results", f"{folder.path} (summary.json{', figures/' * cli.config['figures']})")
        say("curves", f"tensorboard --logdir {shlex.quote(str(folder.path))}")


def _restore_summary(request: Request) -> None:
    """Write a finished run's summary, in case a kill came between its checkpoint and that."""
    folder, saved = request.folder, request.saved
    if folder and saved and saved.summary and request.checkpoint == folder.checkpoint:
        write_json(folder.summary, saved.summary | {"finished": True})


def _start_or_resume(request: Request, folder: RunFolder) -> Start:
    cli, saved = request.cli, request.saved
    if saved:
        record = Record(folder, cli.settings, saved.stages, saved.origin)
        return Start(record, request.checkpoint, [Opening()], first_logged=saved.step + 1)
    source = cli.config["weights_from"]
    origin = {"weights_from": str(Path(source).expanduser().resolve())} if source else {}
    return Start(Record(folder, cli.settings, [], origin), None, [Opening()])


def _new_folder(parent: Path) -> RunFolder:
    if launch() or int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise RunError(
            "Under torchrun or Slurm, give --run_dir so that all ranks share one folder."
        )
    folder = RunFolder.new(parent)
    sys.argv.append(f"--run_dir={folder.path}")  # Lightning starts the other ranks from this
    return folder
