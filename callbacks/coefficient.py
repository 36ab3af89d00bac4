"""Watch the local learning coefficient."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ..optim import Gauge
from . import figures
from .errors import MeasurementError
from .measures.coefficient import estimate
from .measures.posterior import Samples
from .measures.restriction import owned_weights
from .measures.sampler import Sampling
from .protocols import Indexed, data_of, inputs_of, likelihood_of, symmetries_of, targets_of
from .scheduled import ScheduledCallback


class LearningCoefficient(ScheduledCallback):
    """Logs the local learning coefficient on the training set, as `llc/mean` and `llc/error`.

    Where the chains do not settle or the weights are no minimum, the run says so and `llc/mean` is
    NaN. `llc/reading` is always what the chains read.

    Args:
        modules: Sample only these modules' weights. `blocks.0.attention:2` is one head.
        steps: Of each chain; by default from 1,000, for large models, to 3,000.
        chains: Over all devices; by default from 4, for large models, to 8.
        batch_size: Samples in a chain's step; by default enough for 512 targets.
        localization: The precision of the prior around the weights. By default it is chosen at each
            measurement, and logged as `llc/localization`.
        seed: Of the batches and the chains.
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
        figures_every: Draw figures at multiples of this step, besides at the end.
    """

    option = "llc"
    headlines = (
        ("LLC", "{llc/mean:.4g} ± {llc/error:.2g}, at a localization of {llc/localization:.4g}"),
    )
    better: ClassVar = {"llc/error": "lower", "llc/descent": "lower"}

    def __init__(
        self,
        modules: list[str] | None = None,
        steps: int | None = None,
        chains: int | None = None,
        batch_size: int | None = None,
        localization: float | None = None,
        seed: int = 0,
        every: int | None = None,
        per_decade: int | None = None,
        figures_every: int | None = None,
    ) -> None:
        super().__init__(every, per_decade, figures_every)
        self._sampling = Sampling(modules, steps, chains, batch_size, localization, seed)
        self._gauges: Sequence[Gauge] = ()
        self._curves: dict[str, dict[int, float]] = {}  # its own tags and the losses, by step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if names := self._sampling.modules:  # a misspelt one is refused before the run starts
            owned_weights(pl_module, [name.partition(":")[0] for name in names], ())

    def on_first_batch(self, trainer: Trainer, module: LightningModule, batch: Any) -> None:
        self._gauges = symmetries_of(module, inputs_of(batch))

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        samples, shared = _training_set(trainer, module), trainer.world_size > 1
        found = estimate(
            module, samples, likelihood_of(module), self._gauges, self._sampling, shared
        )
        if found.problem:
            step = f" at step {trainer.global_step:,}" * (trainer.state.fn == "fit")
            rank_zero_info(f"There is no learning coefficient to trust{step}: {found.problem}.")
        names = ("mean", "error", "reading", "descent", "localization")
        values = {f"llc/{name}": getattr(found, name) for name in names}
        self._record(trainer, values)
        return values

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._record(trainer, {})

    def figures(self, trainer: Trainer, module: LightningModule) -> Iterator[tuple[str, Figure]]:
        yield "learning_coefficient", figures.coefficient_history(self._curves)

    def state_dict(self) -> dict[str, Any]:
        return {"curves": self._curves}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._curves = state_dict["curves"]

    def _record(self, trainer: Trainer, values: dict[str, float]) -> None:
        """The latest training losses come along at a validation, or always if there is none."""
        if not values or not trainer.enable_validation:
            metrics = trainer.callback_metrics.items()
            values = values | {tag: float(value) for tag, value in metrics if figures.is_loss(tag)}
        for tag, value in values.items():
            self._curves.setdefault(tag, {})[trainer.global_step] = value


def _training_set(trainer: Trainer, module: LightningModule) -> Samples:
    """From a data module that is read by number, or else from the training loader's data set."""
    data: Any = data_of(trainer)
    if isinstance(data, Indexed):
        size, device = data.size("train"), getattr(data, "device", "cpu")

        def batch_at(indices: Tensor) -> Any:
            return data.batch("train", indices.to(device))
    else:
        loader = trainer.train_dataloader
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise MeasurementError(
                "LearningCoefficient draws its own batches from the training set. It needs a data "
                "module that follows gaugelab.callbacks.protocols.Indexed, or a fit with one "
                "DataLoader over a data set that has a length."
            )
        dataset: Any = loader.dataset
        size, collate = len(dataset), loader.collate_fn or default_collate
        if loader.batch_sampler is None:
            raise MeasurementError("LearningCoefficient needs a DataLoader that makes the batches.")

        def batch_at(indices: Tensor) -> Any:
            return collate([dataset[index] for index in indices.tolist()])

    def read(indices: Tensor) -> tuple[Any, Tensor | None]:
        batch = trainer.precision_plugin.convert_input(batch_at(indices))
        return inputs_of(batch), targets_of(batch, likelihood_of(module))

    return Samples(size, read)
