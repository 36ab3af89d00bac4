"""A command line, joined to the run or the checkpoint that it names and checked against it."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import RunError
from ..files import read_tensors
from .branches.parent import Parent, with_inherited_options
from .folder import RunFolder
from .hardware import launch
from .identity import Identity
from .parser import Parser, config_names, early_option, path_option
from .reopening import reopening_options
from .saved import Saved

EVALUATIONS = ("validate", "test", "predict", "figures")
_INFORMATION = {"-h", "--help", "--print_config"}
_THIS_MACHINE = [
    f"--trainer.{option}"
    for option in ("accelerator=auto", "devices=1", "num_nodes=1", "strategy=auto")
]


class Request:
    """Parses a command's options. It changes no file.

    Attributes:
        cli: The parser, with nothing built yet.
        name: The first config's name.
        folder: The run's folder, if one was named.
        checkpoint: The checkpoint to go on from or to evaluate, if there is one.
        saved: What that checkpoint says about its run.
        parent: The run that it is about to branch from, if it is a branch that has saved nothing.
        finished: Whether it has reached the length that is asked for.
    """

    def __init__(self, command: str, options: Sequence[str]) -> None:
        training, configs = command == "fit", config_names(options)
        run_dir, ckpt_path = path_option(options, "run_dir"), path_option(options, "ckpt_path")
        branch_from = path_option(options, "branch_from")
        self.name = "branch" if branch_from else Path(configs[0]).stem if configs else "run"
        self.folder = folder = RunFolder(run_dir) if run_dir else None
        written = folder.read_config() if folder else None
        self.checkpoint = _choose_checkpoint(folder, ckpt_path, training)
        self.saved = saved = _read(self.checkpoint, training) if self.checkpoint else None
        if folder and training and self.checkpoint != folder.checkpoint:
            folder.check_free()
        if command in EVALUATIONS and not (saved or _INFORMATION & {*options}):
            found = f"There is no checkpoint in {run_dir}. " if run_dir else ""
            raise RunError(
                f"{found}`{command}` needs a trained run: give --run_dir or --ckpt_path."
            )

        # `config.yaml` may have been edited, so it is a request like any other, and not the truth.
        settings = saved.identity.settings if saved and (ckpt_path or not written) else written
        options = [*(job.options if (job := launch()) else ()), *options]
        if settings and (command in EVALUATIONS or branch_from or not configs):
            stage = saved.stages[-1] if saved else None
            earlier = reopening_options(settings, stage, run_dir or self.checkpoint)
            options = [*earlier, *([] if training else _THIS_MACHINE), *options]
        elif settings:  # what chance or the hardware chose stays what it was
            old = (saved.identity if saved else Identity(settings)).options
            chosen = ["seed_everything", *["trainer.precision"] * old["prefer_bf16"]]
            options = [*(f"--{name}={old[name]}" for name in chosen), *options]
        else:
            options = with_inherited_options(options)
        own = folder if folder and self.checkpoint == folder.checkpoint else None
        self.cli = Parser(command, options, own.architecture if own else None)
        for key in ("run_dir", "ckpt_path", *["branch_from", "branch_step"] * (not settings)):
            if self.cli.config[key] is not None and early_option(options, key) is None:
                raise RunError(f"Write --{key} in full.")
        self.parent = Parent.named_by(self.cli) if training and not saved else None

        if saved:
            check_settings(saved.identity, self.cli, training=training)
        if folder and written and self.checkpoint != folder.checkpoint:
            check_settings(_identity_of(folder, written), self.cli, training=training)
        self.finished = saved is not None and (
            saved.step >= self.cli.config["trainer.max_steps"] > 0
            or (saved.ended and saved.identity.same_length(Identity(self.cli.settings)))
        )

    def build(self) -> None:
        """Make the model and the data, which must be the run's own."""
        self.cli.build()
        if self.saved:
            self.saved.identity.check_data(self.cli.datamodule)
        elif self.parent:
            self.parent.check_objects(self.cli)

    def check_data(self) -> None:
        """The same check, where the model is not needed."""
        if self.saved:
            self.saved.identity.check_data(self.cli.build_data())


def check_settings(identity: Identity, cli: Parser, *, training: bool) -> None:
    cli.updated(identity).check_settings(Identity(cli.settings), training=training)


def _choose_checkpoint(folder: RunFolder | None, given: Path | None, training: bool) -> Path | None:
    if not (folder and folder.checkpoint.exists()):
        return given
    if given is None or given.resolve() == folder.checkpoint.resolve():
        return folder.checkpoint
    if training:
        raise RunError(f"{folder.path} has its own checkpoint. Drop --ckpt_path or --run_dir.")
    return given


def _read(checkpoint: Path, training: bool) -> Saved:
    contents = read_tensors(checkpoint)
    if "global_step" not in contents:
        raise RunError(f"{checkpoint} is a snapshot; read it with load_run.")
    if training and "optimizer_states" not in contents:
        raise RunError(f"{checkpoint} holds weights alone, so training cannot go on from it.")
    return Saved.from_contents(contents)


def _identity_of(folder: RunFolder, written: str) -> Identity:
    saved = folder.read_saved()
    return saved.identity if saved else Identity(written, bound_to_data=False)
