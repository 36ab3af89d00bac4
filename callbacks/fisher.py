"""Watch the curvature."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..optim import Gauge
from .errors import MeasurementError
from .measures.fisher import check_settings, fisher_spectrum
from .protocols import Probed, data_of, inputs_of, likelihood_of, symmetries_of
from .scheduled import ScheduledCallback


class FisherSpectrum(ScheduledCallback):
    """Logs the top eigenvalues and the trace of the true Fisher matrix on a fixed probe batch.

    Args:
        top_k: How many eigenvalues: `fisher/lambda_max`, `fisher/lambda_2`, ...
        probe_size: Samples in the probe batch, over all devices.
        canonical: Also measure at the canonical point of the orbit, under `fisher/canonical/`.
            The spectrum depends on the point, so compare optimizers there.
        tolerance: The relative accuracy of each eigenvalue. `fisher/residual` is what was reached.
        trace_samples: Random vectors for the trace. `fisher/trace_error` is its standard error.
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
    """

    def __init__(
        self,
        top_k: int = 5,
        probe_size: int = 256,
        canonical: bool = False,
        tolerance: float = 1e-3,
        trace_samples: int = 8,
        every: int | None = None,
        per_decade: int | None = None,
    ) -> None:
        super().__init__(every, per_decade)
        check_settings(top_k, trace_samples, tolerance)
        if probe_size < 1:
            raise MeasurementError(f"probe_size must be positive, not {probe_size}.")
        self.top_k, self.probe_size, self.canonical = top_k, probe_size, canonical
        self.tolerance, self.trace_samples = tolerance, trace_samples
        self._first_batch: Any = None  # the probe, where the data offers none
        self._frames: dict[str, Sequence[Gauge]] = {"fisher": ()}

    def see(self, trainer: Trainer, module: LightningModule, batch: Any) -> None:
        inputs = inputs_of(batch)
        if self._first_batch is None and not isinstance(data_of(trainer), Probed):
            with torch.inference_mode(False):
                head = tree_map_only(Tensor, lambda x: x[: self.probe_size].cpu().clone(), inputs)
                self._first_batch = trainer.strategy.broadcast(head)
        if self.canonical:
            self._frames["fisher/canonical"] = symmetries_of(module, inputs)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        data = data_of(trainer)
        inputs = (
            data.probe_inputs(self.probe_size) if isinstance(data, Probed) else self._first_batch
        )
        values = {}
        for prefix, gauges in self._frames.items():
            found = fisher_spectrum(
                module,
                move_data_to_device(inputs, module.device),
                top_k=self.top_k,
                likelihood=likelihood_of(module),
                gauges=gauges,
                tolerance=self.tolerance,
                trace_samples=self.trace_samples,
                distributed=trainer.world_size > 1,
            )
            for rank, eigenvalue in enumerate(found.eigenvalues.tolist(), 1):
                values[f"{prefix}/lambda_{'max' if rank == 1 else rank}"] = eigenvalue
            relative = (found.residuals / found.eigenvalues).nan_to_num(0, 0)
            values[f"{prefix}/residual"] = float(relative.max())
            values[f"{prefix}/trace"] = found.trace
            values[f"{prefix}/trace_error"] = found.trace_error
        return values

    def state_dict(self) -> dict[str, Any]:
        return {"first_batch": self._first_batch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_batch = state_dict["first_batch"]
