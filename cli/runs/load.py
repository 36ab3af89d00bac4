"""Open a run in a notebook."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ...callbacks.measures.activations import Indices, Site, activations, attention_patterns
from ...datamodules import DataError
from ...lightning_modules.networks.lens import to_transformer_lens
from ..console import quieten
from ..errors import RunError
from ..files import read_tensors
from ..yaml_files import load_yaml
from .events import Curves
from .folder import RunFolder
from .identity import Identity
from .parser import Parser
from .reopening import reopening_options
from .request import check_settings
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
    _load_task: Callable[[], Any]

    @property
    def network(self) -> nn.Module:
        """The model's `network`, or else the model. Names of modules start from here."""
        return getattr(self.model, "network", self.model)

    @cached_property
    def task(self) -> Any:
        """The data module without its files: its tokenizer, its classes and its preprocessing."""
        return self._load_task()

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
        return activations(self.model, self.network, inputs, names)

    def attention(self, inputs: Any) -> dict[str, Tensor]:
        """Each attention layer's pattern, [batch, heads, queries, keys], by the layer's name."""
        return attention_patterns(self.model, self.network, inputs)

    def ablate(
        self,
        name: str,
        *,
        heads: Indices | None = None,
        units: Indices | None = None,
        positions: Indices | None = None,
        index: Any = None,
        mean_over: Any = None,
    ) -> AbstractContextManager[None]:
        """Within this context, part of a module's output is zero, or its mean over other inputs.

        Args:
            name: The module.
            heads: Of an attention module: these heads' outputs, before its output projection.
            units: These entries of the last axis, such as neurons.
            positions: Only at these positions of the sequence.
            index: In place of those three, any index into the output.
            mean_over: Inputs over whose batch to take the mean.

        Example:
            >>> with run.ablate("blocks.0.attention", heads=[2]):
            ...     logits = run.model(tokens)
        """
        site = Site.named(self.network, name, heads, units, positions, index)
        if mean_over is None:
            return site.replaced_by(torch.zeros(()))
        return site.replaced_by(site.read(self.model, mean_over).mean(0, keepdim=True))

    def patch(
        self,
        name: str,
        source: Any,
        *,
        heads: Indices | None = None,
        units: Indices | None = None,
        positions: Indices | None = None,
        index: Any = None,
    ) -> AbstractContextManager[None]:
        """Within this context, part of a module's output is what it is on the inputs `source`.

        `source` has one sample, or as many as the inputs that follow. See `ablate` for the rest.
        """
        site = Site.named(self.network, name, heads, units, positions, index)
        return site.replaced_by(site.read(self.model, source))

    def to_transformer_lens(self) -> Any:
        """A `HookedTransformer` with a copy of the weights. It needs the `lens` extra."""
        return to_transformer_lens(self.network)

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
    stage = saved.stages[-1] if saved else None
    args = [*reopening_options(written or identity.settings, stage, run.path), *options]

    quieten()
    with isolate_rng():
        cli = Parser("load", args, run.architecture)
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
        partial(_load_data, args, identity, run),
        partial(_load_task, args, run),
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


def _load_task(args: list[str], run: RunFolder) -> Any:
    with isolate_rng():
        cli = Parser("load", args, run.architecture)
        if run.classes.exists() and "data.init_args.classes" in cli.config:
            cli.config["data.init_args.classes"] = run.classes.read_text("utf-8").split("\n")[:-1]
        return cli.build_data()


def _load_data(args: list[str], identity: Identity, run: RunFolder) -> Any:
    try:
        with isolate_rng():
            data = Parser("load", args, run.architecture).build_data()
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
