"""The run that a branch starts from: its settings, and whether the branch can follow on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ....datamodules import StreamDataModule
from ...errors import RunError
from ...files import read_tensors
from ..folder import RunFolder
from ..identity import LENGTHS, Identity, is_within
from ..parser import Parser, early_option, path_option
from ..reopening import reopening_options
from ..saved import Stage
from ..weights import check_weights

_ORIGIN = ("branch_from", "branch_step", "weights_from")


@dataclass(frozen=True)
class Parent:
    """A run at the step where a branch leaves it.

    Attributes:
        folder: Where it is kept.
        step: The steps that the branch shares with it.
        stages: All of its stages, also those after that step.
        ended: Whether its training ended by itself at that step, perhaps early.
    """

    folder: RunFolder
    step: int
    stages: list[Stage]
    ended: bool

    @classmethod
    def read(cls, path: Path, step: int | None) -> "Parent":
        folder = RunFolder(path)
        if (saved := folder.read_saved()) is None:
            raise RunError(f"Cannot branch from {path}: it is not a run with a checkpoint.")
        if step is not None and not 0 <= step <= saved.step:
            raise RunError(f"Cannot branch at step {step:,}: {path} has steps 0 to {saved.step:,}.")
        step = saved.step if step is None else step
        return cls(folder, step, saved.stages, saved.ended and step == saved.step)

    @classmethod
    def named_by(cls, cli: Parser) -> "Parent | None":
        """The parent in a new run's settings. Raises if those cannot follow on from it."""
        config = cli.config
        if config["branch_from"] is None:
            if config["branch_step"] is not None:
                raise RunError("--branch_step needs --branch_from.")
            return None
        if config["weights_from"] is not None:
            raise RunError("Give --branch_from or --weights_from, and not both.")
        parent = cls.read(Path(config["branch_from"]).expanduser(), config["branch_step"])
        changed, steps = parent.changes(cli), config["trainer.max_steps"]
        if parent.step and "trainer.accumulate_grad_batches" in changed:
            raise RunError(
                "A branch cannot change trainer.accumulate_grad_batches. Change data.batch_size."
            )
        if 0 < steps < parent.step or (steps == parent.step and {*changed} - {*LENGTHS}):
            raise RunError(
                f"The branch would start at step {parent.step:,} and end at {steps:,}. "
                "Raise --trainer.max_steps, or give an earlier --branch_step."
            )
        return parent

    @property
    def base(self) -> Stage:
        """The stage that took, or would take, the next step. The branch overlays its settings."""
        return [stage for stage in self.stages if stage.start <= self.step][-1]

    @property
    def shared(self) -> list[Stage]:
        """The stages that led to the step. The first made the initial weights."""
        return stages_before(self.stages, self.step)

    def changes(self, cli: Parser) -> list[str]:
        """The options in which the branch differs from its base."""
        base, wanted = self.base_identity(cli), Identity(cli.settings)
        return [name for name in base.differences(wanted) if name not in _ORIGIN]

    def base_identity(self, cli: Parser) -> Identity:
        """With today's defaults for any option that is newer than the parent."""
        return cli.updated(self.base.identity)

    def check_objects(self, cli: Parser) -> None:
        """Raise unless the model takes the parent's weights, and the data is what it seems."""
        weights = read_tensors(self.folder.checkpoint, lazily=True)["state_dict"]
        check_weights(cli.model, weights, self.folder.path)
        old, new = self.base_identity(cli).options, Identity(cli.settings).options
        if isinstance(data := cli.datamodule, StreamDataModule) and not any(
            old.get(name) != new.get(name) for name in new if is_within(name, {"data"})
        ):
            order_seed = data.order_seed
            self.base.identity.check_data(data)
            data.order_seed = order_seed


def stages_before(stages: Sequence[Stage], step: int) -> list[Stage]:
    return [stages[0], *(stage for stage in stages[1:] if stage.start < step)]


def with_inherited_options(options: Sequence[str]) -> list[str]:
    """A new run's options, after its parent's settings if they name one."""
    if (path := path_option(options, "branch_from")) is None:
        return list(options)
    step = early_option(options, "branch_step")
    try:
        step = None if step is None else int(step)
    except ValueError:
        raise RunError(f"branch_step must be a whole number, not {step!r}.") from None
    parent = Parent.read(path, step)
    inherited = reopening_options(parent.base.settings, parent.base, path)
    return [*inherited, "--weights_from=null", *options, f"--branch_step={parent.step}"]
