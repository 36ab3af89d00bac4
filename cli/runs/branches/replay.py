"""Recover a run's full state at a step where none was kept, by training up to it again."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.utilities.seed import isolate_rng

from ....datamodules import StreamDataModule
from ...console import say
from ...errors import RunError
from ...files import read_tensors, replacing
from ...lightning_internals import is_first_process
from ..events import Curves, read_curves
from ..folder import RunFolder
from ..identity import Identity, is_within
from ..parser import Parser, listed
from ..record import Record
from ..reopening import reopening_options
from ..saved import Saved, Stage
from ..training import Start, train
from ..weights import start_from_
from .parent import Parent, stages_before

TOLERANCE = 0.01  # of a replayed loss, relative to the logged one
_SMALLEST_LOSS = 1e-3  # below it, differences count as absolute
_HARDWARE = ("accelerator", "devices", "num_nodes", "strategy", "plugins", "enable_progress_bar")
_UNRECORDED = ("logger", "profiler", "max_time")


@dataclass(frozen=True)
class State:
    """A checkpoint with optimizer state.

    Attributes:
        path: The file.
        step: Its step.
        replay_error: How far the losses that led to it are from the parent's. None if unknown.
    """

    path: Path
    step: int
    replay_error: float | None


def state_at_branch(parent: Parent, branch: Parser, scratch: RunFolder) -> State:
    """The parent's state at its branch step, replayed in `scratch` on the branch's hardware."""
    shared = _shared_folder(parent, branch)
    kept = [*_kept_states(parent, parent.folder.checkpoint.parent), *_kept_states(parent, shared)]
    state = max(kept, key=lambda state: state.step, default=None)
    if state:
        read_tensors(state.path)  # verifies it
        if state.step == parent.step:
            return state
    if is_first_process():
        shutil.rmtree(scratch.path, ignore_errors=True)
        say("replay", f"steps {state.step if state else 0:,} to {parent.step:,}")

    stages = parent.shared
    ends = [*(stage.start for stage in stages[1:]), parent.step]
    for index, end in enumerate(ends):
        if end > (state.step if state else 0):
            _replay_stage(parent, index, end, state, branch, scratch)
            state = State(scratch.checkpoint, end, None)
    error = _departure(read_curves(scratch.path), parent.folder.read_curves())
    if error is not None and not error <= TOLERANCE:
        raise RunError(
            f"Training {parent.folder.path} again gave losses up to {error:.0%} from those that it "
            "logged. That happens on other hardware or versions, and on a GPU without "
            "trainer.deterministic. Branch at a step that has a checkpoint, or start from a "
            "snapshot with --weights_from."
        )
    if shared and error == 0:
        kept = shared / f"step={parent.step}-{os.getpid()}.ckpt"
        with scratch.checkpoint.open("rb") as source, replacing(kept) as target:
            shutil.copyfileobj(source, target)
    return State(scratch.checkpoint, parent.step, error)


def initial_weights(parent: Parent, branch: Parser) -> dict[str, torch.Tensor]:
    """Those that the parent had before its first step."""
    with _own_random_state():
        return _build(parent, 0, branch, initialise=True).model.state_dict()


def _replay_stage(
    parent: Parent, index: int, end: int, state: State | None, branch: Parser, scratch: RunFolder
) -> None:
    stage, threads = parent.stages[index], _Threads(parent.stages[index].threads)
    with _own_random_state():
        cli = _build(parent, index, branch, initialise=state is None)
        record = Record(scratch, stage.settings, parent.stages[: index + 1], {}, is_replay=True)
        path, first = (state.path, state.step + 1) if state else (None, 0)
        trainer = train(cli, Start(record, path, [threads], first, settings_may_differ=True), end)
    threads.restore()
    if trainer.global_step != end:
        raise RunError(f"Training {parent.folder.path} again ended before step {end:,}.")


def _build(parent: Parent, index: int, branch: Parser, *, initialise: bool) -> Parser:
    """One stage's model and data, with nothing that would write outside the run's folder."""
    stage = parent.stages[index]
    options = reopening_options(stage.settings, stage, parent.folder.path)
    cli = Parser("fit", [*options, "--snapshots=null", "--trainer.enable_checkpointing=false"])
    for name in _HARDWARE:
        cli.config[f"trainer.{name}"] = branch.config[f"trainer.{name}"]
    for name in _UNRECORDED:
        cli.config[f"trainer.{name}"] = None
    if _has_data_of(stage, branch):  # which may have moved
        cli.config["data"] = branch.config["data"]
    cli.build()
    stage.identity.check_data(cli.datamodule)
    callbacks = listed(cli.config_init["trainer.callbacks"])
    kept = [c for c in callbacks if not isinstance(c, ModelCheckpoint | Timer)]
    cli.config_init["trainer.callbacks"] = kept
    if initialise and index > 0:  # a branch at step 0
        cli.model.load_state_dict(initial_weights(parent, branch))
    elif initialise and (source := cli.config["weights_from"]):
        start_from_(cli.model, Path(stage.directory or "") / Path(source).expanduser())
    return cli


def _has_data_of(stage: Stage, branch: Parser) -> bool:
    data, changed = branch.datamodule, stage.identity.changes(Identity(branch.settings))
    return (
        isinstance(data, StreamDataModule)
        and data.content_hash() == stage.identity.data_hash
        and not any(is_within(name, {"data"}) for name in changed)
    )


def _kept_states(parent: Parent, folder: Path | None) -> Iterator[State]:
    """The full checkpoints below `folder` that lie on the parent's way to its branch step."""
    for path in sorted(folder.rglob("*.ckpt")) if folder else ():
        with suppress(RunError):
            contents = read_tensors(path, lazily=True)
            saved = Saved.from_contents(contents)
            led_there = stages_before(saved.stages, saved.step)
            if (
                "optimizer_states" in contents
                and 0 < saved.step <= parent.step
                and led_there == stages_before(parent.stages, saved.step)
            ):
                yield State(path, saved.step, 0.0)


def _shared_folder(parent: Parent, branch: Parser) -> Path | None:
    """None for several ranks, which might not all see the same files in it."""
    config = branch.config
    alone = config["trainer.devices"] in (1, "1") and config["trainer.num_nodes"] == 1
    if config["replay_dir"] is None or not alone:
        return None
    name = hashlib.sha256(os.fsencode(parent.folder.path.resolve())).hexdigest()[:16]
    return Path(config["replay_dir"]).expanduser() / name


def _departure(replayed: Curves, logged: Curves) -> float | None:
    """The largest relative difference between the losses that both have."""
    pairs = [
        (value, logged[tag][step])
        for tag, curve in replayed.items()
        if tag in logged and tag.endswith(("/loss", "_loss")) and not tag.startswith("test")
        for step, value in curve.items()
        if step in logged[tag]
    ]
    errors = [abs(a - b) / max(abs(b), _SMALLEST_LOSS) for a, b in pairs if b == b]
    return float(torch.tensor(errors).max()) if errors else None  # unlike `max`, it keeps a NaN


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Parsing a stage's settings seeds everything, and Lightning also notes the seed down."""
    noted = os.environ.get("PL_GLOBAL_SEED")
    with isolate_rng():
        yield
    os.environ.pop("PL_GLOBAL_SEED", None)
    os.environ.update({"PL_GLOBAL_SEED": noted} if noted else {})


class _Threads(Callback):
    """Sets the number of threads, after Lightning has chosen its own for several ranks."""

    def __init__(self, count: int | None) -> None:
        self._count = count

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._before = torch.get_num_threads()
        torch.set_num_threads(self._count or self._before)

    def restore(self) -> None:
        torch.set_num_threads(self._before)
