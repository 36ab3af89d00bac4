"""Open a run in a notebook."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from ..optim.isolation import call, isolated
from .console import quieten
from .errors import RunError
from .events import Curves, read_curves
from .folder import RunFolder, read_tensors
from .parser import Parser


@dataclass(frozen=True, repr=False)
class Run:
    """A run as it stood at one step.

    Attributes:
        folder: Where it is kept.
        step: The step whose weights `model` has.
        model: On the CPU, in eval mode.
        data: The run's data module. `data.split("train")` is that split as one batch.
        config: The resolved settings.
        summary: The contents of `summary.json`.
        steps: The steps that have a snapshot.
    """

    folder: Path
    step: int
    model: LightningModule
    data: Any
    config: dict[str, Any]
    summary: dict[str, Any]
    steps: list[int]

    @cached_property
    def curves(self) -> Curves:
        """Every logged scalar of the whole run: `curves[tag][step]`."""
        return read_curves(self.folder)

    def activations(self, inputs: Any, *names: str) -> dict[str, Tensor]:
        """The outputs of the network's named modules (by default all), at every position.

        Example:
            >>> tokens, _ = run.data.split("val")
            >>> run.activations(tokens, "blocks.0.mlp.neurons", "blocks.0.attention.pattern")
        """
        network = getattr(self.model, "network", self.model)
        modules = {name: module for name, module in network.named_modules() if name}
        if unknown := [name for name in names if name not in modules]:
            raise RunError(
                f"The network has no module {unknown[0]!r}. It has: {', '.join(modules)}."
            )
        found: dict[str, Tensor] = {}
        with isolated(network), torch.no_grad(), ExitStack() as hooks:
            for name in names or modules:
                keep = lambda _, __, output, name=name: found.update({name: output})  # noqa: E731
                hooks.enter_context(modules[name].register_forward_hook(keep))
            call(network, {}, inputs)
        return found

    def __repr__(self) -> str:
        return f"<Run {self.folder} at step {self.step}>"


def load_run(folder: str | Path, step: int | None = None, *options: str) -> Run:
    """A run's model, data and curves: at its checkpoint, or at the snapshot of `step`.

    `options` are as on the command line, such as `"--data.root=/elsewhere"`.
    """
    run = RunFolder(Path(folder).expanduser())
    if (settings := run.read_config()) is None:
        raise RunError(f"{folder} is not a run folder: it has no config.yaml.")
    steps = run.snapshot_steps()
    if step in steps:
        contents = read_tensors(run.snapshot(step))
    else:
        contents = read_tensors(run.checkpoint) if step is None or run.checkpoint.exists() else {}
        if step not in (None, contents.get("global_step")):
            raise RunError(f"{folder} has no weights from step {step}. Its snapshots are {steps}.")
        step = contents["global_step"]

    quieten()
    with isolate_rng():
        cli = Parser("load", ["-c", settings, *options])
        cli.build()
        if cli.datamodule is not None:
            cli.datamodule.prepare_data()
            cli.datamodule.setup("test")
    cli.model.load_state_dict(contents["state_dict"])
    config, summary = yaml.safe_load(settings), run.read_summary()
    return Run(run.path, step or 0, cli.model.eval(), cli.datamodule, config, summary, steps)
