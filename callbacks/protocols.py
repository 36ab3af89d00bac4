"""What the callbacks ask of a module or a data module. Any class that has it will do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..optim import Gauge, find_gauges
from .errors import MeasurementError
from .measures.probe import Likelihood

P = TypeVar("P")


@runtime_checkable
class Probed(Protocol):
    """Data with a fixed probe batch. Without it, a run's first batch serves."""

    def probe_inputs(self, size: int) -> Any: ...


@runtime_checkable
class Indexed(Protocol):
    """Data whose samples can be read by number, as `(inputs, targets)`."""

    def size(self, split: str) -> int: ...
    def batch(self, split: str, indices: Tensor) -> tuple[Tensor, Tensor]: ...


@runtime_checkable
class Table(Indexed, Protocol):
    """Pairs `[a, b, ...]` in `train`, `val` and perhaps `test`; a residue is its own token."""

    modulus: int | None
    group: Literal["additive", "multiplicative"] | None


@runtime_checkable
class Symmetric(Protocol):
    """A module that knows its gauges."""

    @property
    def symmetries(self) -> Sequence[Gauge]: ...


@runtime_checkable
class Embedded(Protocol):
    """A module with one embedding for each token."""

    def token_embeddings(self) -> Tensor: ...


@runtime_checkable
class Neurons(Embedded, Protocol):
    """A module that also shows a layer of neurons, [batch, neurons], behind its logits."""

    def logits_and_neurons(self, tokens: Tensor) -> tuple[Tensor, Tensor]: ...


@runtime_checkable
class Ranked(Protocol):
    """Data over items with a hidden order: `ranks[token]`. Class 1 of `[a, b]` means a > b."""

    ranks: Tensor


@runtime_checkable
class Rows(Protocol):
    """A module whose input is a stack of rows, [batch, rows, features], that can be ablated."""

    row_names: list[str]
    factor_rows: list[bool]

    def rows(self, pairs: Tensor) -> Tensor: ...
    def classify_rows(self, rows: Tensor) -> Tensor: ...


@runtime_checkable
class Prototyped(Protocol):
    """A module with a unit latent for each class, and perhaps a predictor that rotates."""

    def prototypes(self) -> Tensor: ...
    def angles(self) -> Tensor | None: ...


def chunks(
    data: Indexed,
    device: torch.device,
    splits: Sequence[str] = ("train", "val"),
    size: int = 4096,
    limit: int | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The first `limit` samples of each split, `size` at a time. An empty split gives none."""
    for split in splits:
        indices = torch.arange(data.size(split), device=device)[:limit]
        for start in range(0, len(indices), size):
            yield data.batch(split, indices[start : start + size])


def whole_table(table: Table, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Every pair once, in chunks. A table may have no test split, or answer with `val` for it."""
    try:
        has_test = table.size("test") > 0
    except (LookupError, AttributeError, ValueError):
        has_test = False
    if has_test:
        test, val = ([*chunks(table, device, [split], limit=1)] for split in ("test", "val"))
        has_test = not (val and torch.equal(test[0][0], val[0][0]))
    return chunks(table, device, ("train", "val", "test") if has_test else ("train", "val"))


def require(owner: object, protocol: type[P], callback: object) -> P:
    """`owner`, or an error that says what `callback` needs of it."""
    if not isinstance(owner, protocol):
        raise MeasurementError(
            f"{type(callback).__name__} cannot measure {type(owner).__name__}, which does not "
            f"follow gaugelab.callbacks.protocols.{protocol.__name__}."
        )
    return owner


def data_of(trainer: Trainer) -> object:
    return getattr(trainer, "datamodule", None)


def inputs_of(batch: Any) -> Any:
    """What a module's `forward` takes: a dict batch as keywords, else the batch's first entry."""
    if isinstance(batch, Mapping):
        return dict(batch)
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    return tuple(inputs) if isinstance(inputs, list) else inputs


def targets_of(batch: Any, likelihood: Likelihood = "categorical") -> Tensor | None:
    """A dict batch's `labels`, else its second entry, if that suits the likelihood."""
    if isinstance(batch, Mapping):
        targets = batch.get("labels")
    else:
        targets = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    fits = isinstance(targets, Tensor) and targets.is_floating_point() == (likelihood == "gaussian")
    return targets if fits else None


def likelihood_of(module: LightningModule) -> Likelihood:
    """The module's `likelihood`. Without one, `forward` is taken to return logits."""
    return getattr(module, "likelihood", "categorical")


def symmetries_of(module: LightningModule, inputs: Any) -> Sequence[Gauge]:
    """The module's `symmetries`, or else those found from `inputs`."""
    if hasattr(type(module), "symmetries") or "symmetries" in vars(module):
        return module.symmetries  # pyright: ignore[reportReturnType]
    return find_gauges(module, inputs, logits=likelihood_of(module) == "categorical")
