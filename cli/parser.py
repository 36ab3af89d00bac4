"""The options of the command, and the objects that they describe."""

import re
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from inspect import Parameter, signature
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from .. import callbacks, configs, datamodules, lightning_modules  # noqa: F401  (bare class names)
from .errors import RunError
from .folder import CONFIG_HEADER
from .settings import read_yaml
from .snapshots import Snapshots

SLOTS: dict[str, type[Callback]] = {
    "drift": callbacks.GaugeDrift,
    "fisher": callbacks.FisherSpectrum,
    "spectrum": callbacks.SpectralSparsity,
    "ablation": callbacks.RowAblation,
    "ordinal": callbacks.OrdinalGeometry,
    "latent": callbacks.LatentGeometry,
    "snapshots": Snapshots,
}
SIZES = (
    "vocab_size",
    "context",
    "num_classes",
    "features",
    "outputs",
    "seen",
    "unseen",
    "image_size",
)  # what a model learns from its data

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
        command: The `Trainer` method whose options are wanted too.
        args: The options.
    """

    def __init__(self, command: str, args: Sequence[str]) -> None:
        self.command = command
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
                "dump_header": [CONFIG_HEADER.removeprefix("# ")],
            },
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--run_dir", type=str | None, help="The run to start, resume or read.")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to go on from.")
        parser.add_argument(
            "--checkpoint_minutes", type=float, default=10.0, help="Minutes between checkpoints."
        )
        parser.add_argument(
            "--prefer_bf16",
            type=bool,
            default=False,
            help="If trainer.precision is not set: bf16-mixed on a GPU that has it, else float32.",
        )
        for slot, kind in SLOTS.items():
            summary = (kind.__doc__ or "").partition("\n")[0]
            parser.add_argument(f"--{slot}", type=kind | None, help=summary.replace("%", "%%"))
        for size in SIZES:
            parser.link_arguments(f"data.{size}", f"model.init_args.{size}", apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        args = list(_expand(args))
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise RunError(_explain(parser, args, error)) from None
        for name, value in self.config.as_dict().items():
            _refuse_blanks(name, value, Trainer if name == "trainer" else None)
            if value is None and name in ("seed_everything", "checkpoint_minutes"):
                raise RunError(f"{name} needs a value.")
        if not 0 <= (seed := self.config["seed_everything"]) < 2**32:
            raise RunError(f"seed_everything must be from 0 to {2**32 - 1}, not {seed}.")
        for name in ("trainer.val_check_interval", "trainer.log_every_n_steps"):
            if isinstance(value := self.config[name], int | float) and value <= 0:
                raise RunError(f"{name} must be positive, not {value}.")
        if self.config["prefer_bf16"] and self.config["trainer.precision"] is None:
            on_gpu = self.config["trainer.accelerator"] != "cpu" and torch.cuda.is_available()
            fast = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
            self.config["trainer.precision"] = "bf16-mixed" if fast else "32-true"

    def instantiate_classes(self) -> None:
        """Left to `build`, so that settings can be checked before anything is spent."""

    def build(self) -> None:
        """Make `model`, `datamodule` and the callbacks."""
        self.config_init = self.parser.instantiate_classes(self.config)
        self.model, self.datamodule = self.config_init["model"], self.config_init.get("data")

    def make_trainer(
        self, before: Sequence[Callback], after: Sequence[Callback], **overrides: Any
    ) -> Trainer:
        """The configured trainer, with its callbacks and the named ones between two lists."""
        options = self.config_init["trainer"].as_dict()
        listed = options["callbacks"] or []
        named = [self.config_init[slot] for slot in SLOTS if self.config_init[slot] is not None]
        own = listed if isinstance(listed, list) else [listed]
        try:
            return Trainer(**options | {"callbacks": [*before, *own, *named, *after]} | overrides)
        except ValueError as error:
            raise RunError(str(error)) from error

    @property
    def settings(self) -> str:
        """The resolved config as YAML, without where the run is kept."""
        config: Namespace = self.config.clone()
        config["run_dir"] = config["ckpt_path"] = None
        return self.parser.dump(config, skip_none=False)


def option_values(args: Sequence[str], *names: str) -> list[str]:
    """What is given for an option, as `--name=value` or `--name value`."""
    words = list(_split(args, names))
    return [value for name, value in pairwise(words) if name in names]


def _split(args: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    for arg in args:
        yield from arg.split("=", 1) if arg.partition("=")[0] in names else [arg]


def _expand(args: Sequence[str]) -> Iterator[str]:
    """Replace each config's name by its files."""
    previous, names = None, ("-c", "--config")
    for arg in _split(args, names):
        if previous in names:
            *bases, last = _config_files(arg)
            yield from (word for base in bases for word in (base, "-c"))
            yield last
        else:
            yield arg
        previous = arg


def _config_files(config: str) -> list[str]:
    if config.startswith(CONFIG_HEADER):  # a run's own settings, as text
        return [config]
    if config in configs.descriptions():
        return [str(path) for path in configs.files(config)]
    return [str(read_yaml(config, configs.RUNS)[0])]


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
        if end > 1 and args[end - 2] in ("-c", "--config") and "\n" not in arg:
            try:
                parser.parse_args(args[:end])
            except ArgumentError as earlier:
                if str(earlier) == str(error):
                    return f"{arg}: {message}"
    return message
