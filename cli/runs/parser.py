"""The options of the command, and the objects that they describe."""

import re
import sys
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from functools import cached_property
from inspect import Parameter, signature
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from jsonargparse import Namespace, set_loader
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import LightningEnum
from ruamel.yaml import YAMLError

from ... import callbacks, configs, lightning_modules  # noqa: F401  (for bare class names)
from ...datamodules import MODEL_ARGUMENTS
from ..errors import RunError
from ..lightning_internals import keep_counts_whole, take_hyperparameters_from_
from ..mistakes import unwrapping_mistakes
from ..snapshots import Snapshots
from ..yaml_files import config_files, find_file, load_yaml
from .folder import CONFIG_HEADER
from .identity import Identity
from .pretrained import completed
from .sentinels import hide_sentinel_defaults

CONFIG_OPTIONS = ("-c", "--config", "--extends")
# The callbacks that have an option of their own, such as `--fisher`.
NAMED_CALLBACKS: dict[str, type[Callback]] = {
    option: kind
    for kind in (*(getattr(callbacks, name) for name in callbacks.__all__), Snapshots)
    if (option := getattr(kind, "option", None))
}
# One stream of steps; the run's own callbacks do the checkpoints and the printing.
TRAINER_DEFAULTS = {
    "check_val_every_n_epoch": None,
    "devices": 1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Parser(LightningCLI):
    """LightningCLI up to the point of having a model and data. It runs nothing by itself.

    Args:
        command: The command's name, for the help.
        args: The options. A config may also be a run's settings, as text.
        architecture: A run's `architecture` folder, if that run's weights are about to be loaded.
    """

    def __init__(self, command: str, args: Sequence[str], architecture: Path | None = None) -> None:
        self.command, self._architecture = command, architecture
        import_from(Path.cwd())
        keep_counts_whole()
        set_loader("yaml_1_2", _load_value, (YAMLError,))
        super().__init__(
            args=list(args),
            run=False,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults=TRAINER_DEFAULTS,
            auto_configure_optimizers=False,
            parser_kwargs={
                "prog": f"gaugelab {command}",
                "description": "Options overlay the configs before them. -c also takes a name.",
                "exit_on_error": False,
                "parser_mode": "yaml_1_2",
                "dump_header": [CONFIG_HEADER.removeprefix("# ")],
            },
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--extends", type=_already_read, help="In a config: the configs that it overlays."
        )
        parser.add_argument("--run_dir", type=str | None, help="The run to start, resume or read.")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to go on from.")
        parser.add_argument(
            "--branch_from",
            type=str | None,
            help="A run to start from, with its settings.",
        )
        parser.add_argument(
            "--branch_step", type=int | None, help="The step of that run; by default its last."
        )
        parser.add_argument(
            "--replay_dir", type=str | None, help="Where branches keep and share replayed states."
        )
        parser.add_argument(
            "--weights_from",
            type=str | None,
            help="A run, a snapshot or a safetensors file whose weights to start from, at step 0.",
        )
        parser.add_argument(
            "--checkpoint_minutes", type=float, default=10.0, help="Minutes between checkpoints."
        )
        parser.add_argument(
            "--figures",
            type=bool,
            default=True,
            help="Whether `fit` draws figures. `gaugelab figures` can draw them later.",
        )
        parser.add_argument(
            "--prefer_bf16",
            type=bool,
            default=False,
            help="If trainer.precision is not set: bf16-mixed on a GPU that has it, else float32.",
        )
        parser.add_argument(
            "--tf32",
            type=bool | None,
            help="Whether a GPU may use TF32 in training. Null leaves that to torch.",
        )
        for option, kind in NAMED_CALLBACKS.items():
            summary = (kind.__doc__ or "").partition("\n")[0]
            parser.add_argument(f"--{option}", type=kind | None, help=summary.replace("%", "%%"))
        for name in MODEL_ARGUMENTS:
            parser.link_arguments(f"data.{name}", f"model.init_args.{name}", apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        self.config = self._parse(args)

    def instantiate_classes(self) -> None:
        """Left to `build`, so that settings can be checked before anything is spent."""

    def build(self) -> None:
        """Make `model`, `datamodule`, and the objects in `config_init`."""
        self.config_init = self._instantiate(completed(self.config, self._architecture))
        self.model, self.datamodule = self.config_init["model"], self.config_init.get("data")

    def build_data(self) -> Any:
        """The data module alone."""
        config = completed(self.config, self._architecture)
        return self._instantiate(Namespace(data=config.get("data"))).get("data")

    def build_model(self, arguments: dict[str, Any]) -> LightningModule:
        """The model alone, given the `arguments` that the data would have passed to it."""
        stand_in = Namespace(
            class_path=f"{__name__}.{_RecordedData.__name__}",
            init_args=Namespace(arguments=arguments),
        )
        model = completed(self.config, self._architecture)["model"]
        return self._instantiate(Namespace(data=stand_in, model=model))["model"]

    @cached_property
    def settings(self) -> str:
        """The resolved config as YAML, without where the run is kept or whether it draws."""
        return self._dump(self.config)

    def resolve(self, args: Sequence[str]) -> str:
        """The `settings` that other options would give."""
        return self._dump(self._parse(args))

    def updated(self, identity: Identity) -> Identity:
        """A run's identity, with the defaults of any options that are newer than the run."""
        if identity.options.keys() == Identity(self.settings).options.keys():
            return identity
        return Identity(self.resolve(as_config(identity.settings)), identity.data)

    def _parse(self, given: Sequence[str]) -> Namespace:
        args = list(_expand(given))
        try:
            config = self.parser.parse_args(args)
        except ArgumentError as error:
            if hide_sentinel_defaults():  # parsing has only now imported the optimizer
                return self._parse(given)
            raise RunError(_explain(self.parser, args, error)) from None
        for name, value in config.as_dict().items():
            _refuse_blanks(name, value, Trainer if name == "trainer" else None)
            if value is None and name in ("seed_everything", "checkpoint_minutes", "figures"):
                raise RunError(f"{name} needs a value.")
        if not 0 <= (seed := config["seed_everything"]) < 2**32:
            raise RunError(f"seed_everything must be from 0 to {2**32 - 1}, not {seed}.")
        for name in ("branch_from", "weights_from"):  # `runs/a/` is `runs/a`
            config[name] = config[name] and str(Path(config[name]))
        for name in ("trainer.val_check_interval", "trainer.log_every_n_steps"):
            if isinstance(value := config[name], int | float) and value <= 0:
                raise RunError(f"{name} must be positive, not {value}.")
        for callback in listed(config["trainer.callbacks"]):
            for name, value in callback.items():
                if isinstance(value, LightningEnum):  # as in Timer; it cannot be dumped
                    callback[name] = value.value
        if config["prefer_bf16"] and config["trainer.precision"] is None:
            on_gpu = config["trainer.accelerator"] != "cpu" and torch.cuda.is_available()
            fast = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
            config["trainer.precision"] = "bf16-mixed" if fast else "32-true"
        return config

    def _dump(self, config: Namespace) -> str:
        config = config.clone()
        config["run_dir"] = config["ckpt_path"] = config["replay_dir"] = None
        config.pop("extends")
        config.pop("figures")
        return self.parser.dump(config, skip_none=False, skip_validation=True, format="yaml")

    def _instantiate(self, config: Namespace) -> Namespace:
        take_hyperparameters_from_(self, load_yaml(self.settings))
        with unwrapping_mistakes():
            return self.parser.instantiate_classes(config)  # pyright: ignore[reportReturnType]


class _RecordedData(LightningDataModule):
    """Has the attributes that a run's data had, and nothing else."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(arguments)


def listed(value: Any) -> list[Any]:
    """An option that takes one thing, several or none, as a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def import_from(directory: Path) -> None:
    """Let a `class_path` name a file there. It comes last, so that it can shadow no library."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def as_config(settings: str) -> list[str]:
    """A run's settings as options."""
    return ["-c", settings if _is_settings(settings) else f"{CONFIG_HEADER}\n{settings}"]


def config_names(args: Sequence[str]) -> list[str]:
    return [value for name, value in pairwise(_split(args)) if name in CONFIG_OPTIONS]


def early_option(args: Sequence[str], key: str) -> str | None:
    """A top-level option, from a config or the command line, ahead of parsing the rest."""
    given = None
    for name, value in pairwise(_split(args, f"--{key}")):
        if name == f"--{key}":
            given = None if value == "null" else value
        elif name in CONFIG_OPTIONS and not _is_settings(value):
            for contents in config_files(find_file(value, configs.RUNS)).values():
                given = given if contents.get(key) in (None, "") else str(contents[key])
    return given


def path_option(args: Sequence[str], key: str) -> Path | None:
    given = early_option(args, key)
    return None if given is None else Path(given).expanduser()


def _load_value(text: str) -> Any:
    return _dotted_keys_last(load_yaml(text)) if text.strip() else text


def _dotted_keys_last(value: Any) -> Any:
    """jsonargparse lets `a: {c: 2}` wipe out an earlier `a.b: 1`, but not a later one."""
    if not isinstance(value, dict):
        return value
    keys = sorted(value, key=lambda key: str(key).count("."))
    return {key: _dotted_keys_last(value[key]) for key in keys}


def _already_read(_: Any) -> None:
    """`_expand` has put the files that a config extends before it."""


def _is_settings(config: str) -> bool:
    return config.startswith(CONFIG_HEADER)


def _split(args: Sequence[str], *more: str) -> Iterator[str]:
    """`args` with `--config=x`, and `more` options like it, as two words."""
    for arg in args:
        yield from arg.split("=", 1) if arg.partition("=")[0] in (*CONFIG_OPTIONS, *more) else [arg]


def _expand(args: Sequence[str]) -> Iterator[str]:
    """Replace each config by its files."""
    words = _split(args)
    for word in words:
        if word not in CONFIG_OPTIONS or (config := next(words, None)) is None:
            yield word
        elif _is_settings(config):
            yield from ("-c", config)
        else:
            for path in config_files(find_file(config, configs.RUNS)):
                yield from ("-c", str(path))


def _refuse_blanks(name: str, settings: Any, owner: Any) -> None:
    """A key with nothing after it is null, which jsonargparse lets through for any type."""
    if not isinstance(settings, dict):
        return
    if "class_path" in settings:
        owner, settings = resolve_name(settings["class_path"]), settings.get("init_args", {})
    bases = reversed(owner.__mro__) if isinstance(owner, type) else ()
    known = {key: p for base in bases for key, p in signature(base.__init__).parameters.items()}
    for key in (key for key in settings if key in known):
        default, kind = known[key].default, known[key].annotation
        optional = default in (None, Parameter.empty) or re.search(
            "None|Optional|Any|_empty", str(kind)
        )
        if settings[key] is None and not optional:
            raise RunError(f"{name}.{key} needs a value, and is empty or null.")
        _refuse_blanks(f"{name}.{key}", settings[key], kind)


def _explain(parser: LightningArgumentParser, args: list[str], error: ArgumentError) -> str:
    """The parser's complaint in brief, with the file that causes it if one does."""
    if not any(arg.startswith(("-c", "--config", "--model")) for arg in args):
        return "Give a config, such as `-c clock`. `gaugelab configs` lists them."
    lines = [line.strip(" -") for line in str(error).splitlines()]
    noise = (
        "Does not validate against any",
        "Subtypes:",
        "Errors:",
        "Given value",
        "Expected a <class 'NoneType'>",
        "Problem with given class_path",
    )
    message = " ".join(line for line in lines if line and not line.startswith(noise))
    for end, arg in enumerate(args, 1):
        if end > 1 and args[end - 2] == "-c" and not _is_settings(arg):
            try:
                parser.parse_args(args[:end])
            except ArgumentError as earlier:
                if str(earlier) == str(error):
                    return f"{arg}: {message}"
    return message
