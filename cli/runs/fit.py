"""`gaugelab fit`: start a run, branch it from another, resume it, or say that it has finished."""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import Trainer

from ..console import say
from ..errors import RunError
from ..files import write_json
from ..lightning_internals import is_first_process
from .branches.parent import Parent
from .branches.past import SharedPast
from .branches.replay import initial_weights, state_at_branch
from .folder import RunFolder
from .guard import Interrupted
from .headlines import findings
from .identity import Identity
from .parser import Parser
from .progress import Opening
from .record import Record
from .request import Request
from .supported import refuse_unsupported
from .trainers import training_trainer
from .training import train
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
    record = None

    def has_begun() -> bool:
        return record is not None and record.has_begun

    with folder.claimed(has_begun, is_new) if is_first_process() else nullcontext():
        if request.parent:
            record, start = _branch(request.cli, request.parent, folder)
        else:
            record, start = _start_or_resume(request, folder)
        try:
            trainer = start()
        except Interrupted:
            if is_first_process():
                resume = shlex.quote(f"--run_dir={folder.path}")
                say("stopped", f"at step {folder.read_summary()['step']:,}. Resume with {resume}")
            raise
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


def _start_or_resume(request: Request, folder: RunFolder) -> tuple[Record, Callable[[], Trainer]]:
    """The run's record, and the call that trains it."""
    cli, saved = request.cli, request.saved
    if saved:
        record = Record(folder, cli.settings, saved.stages, saved.origin)
    else:
        source = cli.config["weights_from"]
        origin = {"weights_from": str(Path(source).expanduser().resolve())} if source else {}
        record = Record(folder, cli.settings, [], origin)
    first = saved.step + 1 if saved else 0
    return record, partial(train, cli, record, request.checkpoint, [Opening()], first_logged=first)


def _branch(cli: Parser, parent: Parent, folder: RunFolder) -> tuple[Record, Callable[[], Trainer]]:
    """The same for a branch that has saved nothing yet. Any replay happens here."""
    if is_first_process():
        _announce(cli, parent)
    origin: dict[str, Any] = {
        "parent": str(parent.folder.path.resolve()),
        "branch_step": parent.step,
    }
    if parent.step == 0:
        cli.model.load_state_dict(initial_weights(parent, cli))
        record = Record(folder, cli.settings, parent.shared, origin)
        return record, partial(train, cli, record, None, [Opening()])
    state = state_at_branch(parent, cli, folder.replay)
    if is_first_process() and state.replay_error is None:
        say("warning", "the parent logged no loss to check the replay against")
    elif is_first_process() and state.replay_error:
        say("warning", f"the replay's losses are up to {state.replay_error:.1e} from the parent's")
    origin["replay_error"] = state.replay_error
    record = Record(folder, cli.settings, parent.shared, origin)
    callbacks = [Opening(), SharedPast(parent, record, parent.ended and not parent.changes(cli))]
    return record, partial(train, cli, record, state.path, callbacks, settings_may_differ=True)


def _announce(cli: Parser, parent: Parent) -> None:
    say("branch", f"from step {parent.step:,} of {parent.folder.path}")
    base = parent.base_identity(cli)
    for stage in parent.stages:
        if stage.start > parent.step and base.differences(cli.updated(stage.identity)):
            say("note", f"its settings changed at step {stage.start:,}; these are the earlier ones")
            break
    old, new = base.options, Identity(cli.settings).options
    for name in parent.changes(cli):
        say("changed", f"{name} from {old.get(name)} to {new.get(name)}")


def _new_folder(parent: Path) -> RunFolder:
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) > 1:
        raise RunError(
            "Under torchrun or Slurm, give --run_dir so that all ranks share one folder."
        )
    folder = RunFolder.new(parent)
    sys.argv.append(f"--run_dir={folder.path}")  # Lightning starts the other ranks from this
    return folder
