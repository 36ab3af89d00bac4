"""Watch the curvature."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, ClassVar

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..optim import Gauge
from . import figures
from .errors import MeasurementError
from .measures.fisher import check_settings, fisher_density, fisher_spectrum
from .measures.layers import NOT_LINEAR, describe_left_out, layer_spectra
from .measures.order import LayerHistory
from .measures.scan import Scan, singular_orders
from .measures.targets import counted_outside_forward, labels_of
from .protocols import Probed, data_of, inputs_of, likelihood_of, symmetries_of, targets_of
from .scheduled import ScheduledCallback


class FisherSpectrum(ScheduledCallback):
    """Logs the top eigenvalues and the trace of the true Fisher matrix on a fixed probe batch.

    Args:
        top_k: How many eigenvalues: `fisher/lambda_max`, `fisher/lambda_2`, ...
        probe_size: Samples in the probe batch, over all devices.
        canonical: Also measure at the canonical point of the orbit, under `fisher/canonical/`.
            The spectrum depends on the point, so compare optimizers there.
        density: Also draw the spectral density, whenever figures are drawn.
        layers: Also log each linear layer's Fisher factor and activations at the canonical point,
            and the singular orders that can be read from them so far.
        tolerance: The relative accuracy of each eigenvalue. `fisher/residual` is what was reached.
        trace_samples: Random vectors for the trace, and for each layer's factor.
        chunk_size: Samples at a time on each device; by default what fills a sixteenth of it.
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
        figures_every: Draw figures at multiples of this step, besides at the end.
        orders: Also scan each layer's weakest unit or direction for its singular order, which
            needs no trajectory: `fisher/scan_order/<layer>`.
    """

    option = "fisher"
    headlines = (
        ("orders", "{fisher/readable_cells:.0f} of {fisher/cells:.0f} cells readable"),
        ("Fisher", "top eigenvalue {fisher/lambda_max:.3g}, trace {fisher/trace:.3g}"),
    )
    better: ClassVar = {
        "fisher/readable_cells": "higher",
        "fisher/order_r2/*": "higher",
        "fisher/*residual": "lower",
        "fisher/*trace_error": "lower",
    }

    def __init__(
        self,
        top_k: int = 5,
        probe_size: int = 256,
        canonical: bool = False,
        density: bool = False,
        layers: bool = False,
        tolerance: float = 1e-3,
        trace_samples: int = 8,
        chunk_size: int | None = None,
        every: int | None = None,
        per_decade: int | None = None,
        figures_every: int | None = None,
        orders: bool = False,
    ) -> None:
        super().__init__(every, per_decade, figures_every)
        check_settings(top_k, trace_samples, tolerance)
        if min(probe_size, 1 if chunk_size is None else chunk_size) < 1:
            raise MeasurementError("probe_size and chunk_size must be positive.")
        self.top_k, self.probe_size, self.chunk_size = top_k, probe_size, chunk_size
        self.canonical, self.density, self.layers = canonical, density, layers
        self.orders = orders
        self.tolerance, self.trace_samples = tolerance, trace_samples
        self._first_batch: Any = None  # inputs and mask: the probe, where the data offers none
        self._gauges: Sequence[Gauge] = ()
        self._history = LayerHistory()
        self._profiles: dict[str, dict[str, float]] = {}
        self._scans: dict[str, Scan] = {}

    def on_first_batch(self, trainer: Trainer, module: LightningModule, batch: Any) -> None:
        inputs, targets = inputs_of(batch), targets_of(batch)
        if self._first_batch is None and not isinstance(data_of(trainer), Probed):
            mask = None if targets is None else counted_outside_forward(module, inputs, targets)
            mask = None if mask is None or mask.all() else mask
            with torch.inference_mode(False):
                head = tree_map_only(
                    Tensor,
                    lambda x: (x[: self.probe_size] if x.ndim else x).cpu().clone(),
                    (inputs, mask),
                )
                self._first_batch = trainer.strategy.broadcast(head)
        if self.canonical or self.layers or self.orders:
            self._gauges = symmetries_of(module, inputs)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        probe, values = self._probe(trainer, module), {}
        accuracy = {"tolerance": self.tolerance, "trace_samples": self.trace_samples}
        frames = {"fisher": ()} | ({"fisher/canonical": self._gauges} if self.canonical else {})
        for prefix, gauges in frames.items():
            found = fisher_spectrum(module, top_k=self.top_k, gauges=gauges, **accuracy, **probe)
            for rank, eigenvalue in enumerate(found.eigenvalues.tolist(), 1):
                values[f"{prefix}/lambda_{'max' if rank == 1 else rank}"] = eigenvalue
            relative = found.residuals / found.eigenvalues
            # A value within its error of zero has no relative error; it counts against the largest.
            is_zero = found.eigenvalues <= found.residuals
            relative[is_zero] = found.residuals[is_zero] / found.eigenvalues[0]
            values[f"{prefix}/residual"] = float(relative.nan_to_num(0, math.inf).max())
            values[f"{prefix}/trace"] = found.trace
            values[f"{prefix}/trace_error"] = found.trace_error
        values |= self._measure_layers(trainer, module, probe) if self.layers else {}
        return values | (self._measure_orders(module, probe) if self.orders else {})

    def before_figures(self, trainer: Trainer, module: LightningModule) -> None:
        if self.density:
            gauges = self._gauges if self.canonical else ()
            self._density = fisher_density(module, gauges=gauges, **self._probe(trainer, module))

    def figures(self, trainer: Trainer, module: LightningModule) -> Iterator[tuple[str, Figure]]:
        if self.density:
            yield "fisher_density", figures.spectral_density(*self._density)
        if self._profiles:
            yield "fisher_layers", figures.layer_profiles(self._profiles)
            yield "singular_orders", figures.order_table(self._history.fits(likelihood_of(module)))
        if self._scans:
            yield "order_scans", figures.order_scans(self._scans)

    def state_dict(self) -> dict[str, Any]:
        return {"first_batch": self._first_batch, "history": self._history.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_batch = state_dict["first_batch"]
        self._history = LayerHistory(state_dict["history"])

    def _probe(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        data = data_of(trainer)
        probe = (data.probe_inputs(self.probe_size), None) if isinstance(data, Probed) else None
        inputs, mask = move_data_to_device(probe or self._first_batch, module.device)
        return {
            "inputs": trainer.precision_plugin.convert_input(inputs),
            "mask": mask if labels_of(inputs) is None else None,  # else the model's loss decides
            "likelihood": likelihood_of(module),
            "chunk_size": self.chunk_size,
            "distributed": trainer.world_size > 1,
        }

    def _measure_orders(self, module: LightningModule, probe: dict[str, Any]) -> dict[str, float]:
        scans = singular_orders(module, gauges=self._gauges, **probe)
        self._scans = {name.removeprefix("network."): scan for name, scan in scans.items()}
        values = {}
        for name, scan in self._scans.items():
            values[f"fisher/scan_order/{name}"] = scan.order or math.nan  # not readable
            values[f"fisher/scan_distance/{name}"] = scan.distance
        return values

    def _measure_layers(
        self, trainer: Trainer, module: LightningModule, probe: dict[str, Any]
    ) -> dict[str, float]:
        spectra = layer_spectra(module, samples=self.trace_samples, gauges=self._gauges, **probe)
        # That embeddings and convolutions are left out is no news.
        unexpected = {name: why for name, why in spectra.left_out.items() if why != NOT_LINEAR}
        if unexpected and not self._profiles:
            rank_zero_info(describe_left_out(unexpected))
        spectra = {name.removeprefix("network."): layer for name, layer in spectra.items()}
        self._profiles = {name: self._history.add(name, layer) for name, layer in spectra.items()}
        values = {
            f"fisher/{key}/{name}": value
            for name, profile in self._profiles.items()
            for key, value in profile.items()
        }
        for key in ("fisher_min", "activation_min", "stable_rank"):
            # A layer whose input is constant, such as an expert with one row, has no stable rank.
            if defined := [p[key] for p in self._profiles.values() if not math.isnan(p[key])]:
                values[f"fisher/median_{key}"] = median(defined)
        if trainer.state.fn != "fit":  # one point is no trajectory
            return values
        cells = {
            f"{o}/{name}": fit
            for name, fits in self._history.fits(likelihood_of(module)).items()
            for o, fit in fits.items()
        }
        for cell, fit in cells.items():
            values[f"fisher/order/{cell}"] = fit.order or math.nan  # not readable
            values[f"fisher/order_r2/{cell}"] = fit.r2
        values["fisher/cells"] = len(cells)
        values["fisher/readable_cells"] = sum(fit.order is not None for fit in cells.values())
        return values
