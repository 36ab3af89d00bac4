"""Open a run in a notebook."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from ...datamodules import DataError
from ...optim.isolation import call, isolated
from ..console import quieten
from ..errors import RunError
from ..files import read_tensors
from ..yaml_files import load_yaml
from .events import Curves
from .folder import RunFolder
from .identity import Identity
from .parser import Parser
from .request import check_settings, reopening_options
from .saved import Saved


@dataclass(frozen=True, repr=False)
class Run:
    """A run as it stood at one step.

    Attributes:
        folder: Where it is kept.
        step: The step whose weights `model` has.
        model: On the CPU, in eval mode.
        config: The resolved settings.
        summary: The contents of `summary.json`.
        steps: The steps that have a snapshot.
    """

    folder: Path
    step: int
    model: LightningModule
    config: dict[str, Any]
    summary: dict[str, Any]
    steps: list[int]
    _load_data: Callable[[], Any]

    @cached_property
    def data(self) -> Any:
        """The run's data module, read on first use. `data.split("train")` is one batch."""
        return self._load_data()

    @cached_property
    def curves(self) -> Curves:
        """Every logged scalar of the whole run: `curves[tag][step]`."""
        return RunFolder(self.folder).read_curves()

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


def load_run(
    folder: str | Path, step: int | None = None, *options: str, averaged: bool = True
) -> Run:
    """A run's model, data and curves: at its checkpoint, or at the snapshot of `step`.

    Args:
        folder: The run's folder.
        step: One of `run.steps`, or the checkpoint's step.
        *options: As on the command line, such as `"--data.root=/elsewhere"`.
        averaged: For a run with weight averaging: the average, which `val/*` scores, or else the
            weights that the optimizer trains, which the callbacks measure.
    """
    run = RunFolder(Path(folder).expanduser())
    written, saved = run.read_config(), run.read_saved()
    if written is None and saved is None:
        raise RunError(f"{folder} is not a run folder: it has no config.yaml.")
    contents, step = _read_weights(run, step, saved)
    if saved is None and "config" in contents["gaugelab"]:  # snapshots of format 1 have none
        saved = Saved.from_contents(contents)
    identity = saved.identity if saved else Identity(written or "", bound_to_data=False)
    args = [*reopening_options(written or identity.settings, saved, run.path), *options]

    quieten()
    with isolate_rng():
        cli = Parser("load", args)
        check_settings(identity, cli, training=False)
        if saved and saved.model_arguments is not None:
            model = cli.build_model(saved.model_arguments)
        else:
            cli.build()
            model = cli.model
    trained = contents.get("current_model_state", contents["state_dict"])
    model.load_state_dict(contents["state_dict"] if averaged else trained)
    loaded = Run(
        run.path,
        step,
        model.eval(),
        load_yaml(identity.settings),
        run.read_summary(),
        run.snapshot_steps(),
        partial(_load_data, args, identity),
    )
    if options:  # they say where the data is, so a wrong place should be refused now
        _ = loaded.data
    return loaded


def _read_weights(
    run: RunFolder, step: int | None, saved: Saved | None
) -> tuple[dict[str, Any], int]:
    steps = run.snapshot_steps()
    if step is not None and step in steps:
        return read_tensors(run.snapshot(step)), step
    if step is not None and not (saved and saved.step == step):
        raise RunError(f"{run.path} has no weights from step {step}. Its snapshots are {steps}.")
    contents = read_tensors(run.checkpoint)
    return contents, contents["global_step"]


def _load_data(args: list[str], identity: Identity) -> Any:
    try:
        with isolate_rng():
            data = Parser("load", args).build_data()
            identity.check_data(data)
            if data is not None:
                data.prepare_data()
                data.setup("test")
    except DataError as error:
        raise DataError(
            f"{error} If the run's data has moved, say where it is, as in "
            'load_run(folder, None, "--data.root=PLACE") or "--data.path=PLACE".'
        ) from None
    return data
