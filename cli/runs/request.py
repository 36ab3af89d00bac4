"""A command line, joined to the run or the checkpoint that it names and checked against it."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import RunError
from ..files import read_tensors
from .folder import RunFolder
from .identity import LOCATIONS, Identity
from .parser import Parser, as_config, config_names, import_from, path_option
from .saved import Saved

EVALUATIONS = ("validate", "test", "predict")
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
        finished: Whether it has reached the length that is asked for.
    """

    def __init__(self, command: str, options: Sequence[str]) -> None:
        training, configs = command == "fit", config_names(options)
        run_dir, ckpt_path = path_option(options, "run_dir"), path_option(options, "ckpt_path")
        self.name = Path(configs[0]).stem if configs else "run"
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
        if settings and (command in EVALUATIONS or not configs):
            earlier = reopening_options(settings, saved, run_dir or self.checkpoint)
            options = [*earlier, *([] if training else _THIS_MACHINE), *options]
        elif settings:  # what chance or the hardware chose stays what it was
            old = (saved.identity if saved else Identity(settings)).options
            chosen = ["seed_everything", *["trainer.precision"] * old["prefer_bf16"]]
            options = [*(f"--{name}={old[name]}" for name in chosen), *options]
        self.cli = Parser(command, options)
        for key, found in (("run_dir", run_dir), ("ckpt_path", ckpt_path)):
            if self.cli.config[key] and not found:
                raise RunError(f"Write --{key} in full.")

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

    def check_data(self) -> None:
        """The same check, where the model is not needed."""
        if self.saved:
            self.saved.identity.check_data(self.cli.build_data())


def check_settings(identity: Identity, cli: Parser, *, training: bool) -> None:
    wanted = Identity(cli.settings)
    if identity.options.keys() != wanted.options.keys():  # it may lack options that are newer
        identity = Identity(cli.resolve(as_config(identity.settings)), identity.data)
    identity.check_settings(wanted, training=training)


def reopening_options(settings: str, saved: Saved | None, place: Path | None) -> list[str]:
    """Options that repeat a run from any working directory.

    A relative path to data is looked for where the run was started, then here, and then in the
    folders above the run's own `place`. The data's hash tells whether the right thing was found.
    """
    options = as_config(settings)
    if saved and saved.directory:
        import_from(saved.directory)
    if not (saved and place and saved.identity.data_hash):
        return options
    starts = [*filter(None, [saved.directory]), Path.cwd(), *place.resolve().parents]
    for name, value in Identity(settings).options.items():
        if name in (*LOCATIONS, "data.cache_dir") and isinstance(value, str):
            start = next((start for start in starts if (start / value).exists()), Path.cwd())
            if (start / value).resolve() != Path(value).resolve():
                options.append(f"--{name}={start / value}")
    return options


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
