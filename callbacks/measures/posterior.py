"""The tempered posterior around a model's weights, as a potential for Langevin chains."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...optim.isolation import Precision
from ..errors import MeasurementError
from .likelihoods import AnyLikelihood, divergence, shaped_for
from .memory import check_memory
from .probe import CHUNK_SHARE, output_of, try_one
from .targets import IGNORED, labels_of, targets_by_position

BATCH_TARGETS = 512  # a batch has about so many targets by default,
SMALLEST_BATCH = 8  # and at least so many samples
COPIES = 10  # of the sampled weights, for each chain
_NARROW = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Samples:
    """A data set that is read by number. `read` gives inputs, and their targets or None."""

    size: int
    read: Callable[[Tensor], tuple[Any, Tensor | None]]

    @classmethod
    def of(cls, inputs: Any, targets: Tensor | None) -> "Samples":
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        data = inputs, labels_of(inputs) if targets is None else targets
        sizes = {len(x) for x in tree_leaves(data) if isinstance(x, Tensor) and x.ndim}
        if len(sizes) != 1:
            raise MeasurementError(
                f"The inputs and targets must be tensors of one length, not {sorted(sizes)}."
            )

        def read(indices: Tensor) -> tuple[Any, Tensor | None]:
            return tree_map_only(Tensor, lambda x: x[indices] if x.ndim else x, data)

        return cls(sizes.pop(), read)


class Batch(NamedTuple):
    """Some samples, with the model's output at `w*`.

    Attributes:
        targets: Shaped as the output predicts them.
        counted: False where a target is ignored.
    """

    inputs: Any
    reference: Tensor
    targets: Tensor | None
    counted: Tensor | None


class Posterior:
    """`U = n beta K(w)`, where K is a sample's mean KL divergence from the model at `w*`.

    Near a minimum the loss on the targets rises as K does, but most of its gradient on a batch is
    the targets' noise.

    Args:
        model: Already isolated.
        weights: `w*`, where it is not the model's own.
        free: The parameters to sample, each with a mask of its entries or None for all.
        samples: The data.
        likelihood: What the output means.
        batch_size: Samples in a batch.
        seed: Of the batches.

    Attributes:
        centre: The free entries of `w*`, in a row. A position is a displacement from it.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[Tensor, Tensor],
        free: Mapping[Tensor, Tensor | None],
        samples: Samples,
        likelihood: AnyLikelihood,
        batch_size: int | None,
        seed: int,
    ) -> None:
        self._model, self._free, self.samples = model, free, samples
        # In 16 bits, a chain's moves along the stiff directions would be lost to rounding.
        self._is_narrow = any(p.dtype in _NARROW for p in model.parameters())
        self._weights: dict[Tensor, Tensor] = {
            p: _widened(weights.get(p, p).detach()) for p in model.parameters()
        }
        self.likelihood: AnyLikelihood = likelihood
        self._rng, self._waiting = torch.Generator().manual_seed(seed), torch.arange(0)
        parts = [
            self._weights[p][... if mask is None else mask].flatten() for p, mask in free.items()
        ]
        self._sizes, self.centre = [len(part) for part in parts], torch.cat(parts)

        one = move_data_to_device(samples.read(torch.arange(1))[0], self.centre.device)
        shape, footprint = try_one(model, one)
        default = max(SMALLEST_BATCH, BATCH_TARGETS // shape[:-1].numel())
        self.batch_size = min(samples.size, batch_size or default)
        self._batch_bytes = footprint * self.batch_size
        self._together: bool | None = None  # whether the chains run as one batch
        self._batch = self.batch(torch.arange(self.batch_size))

    def check_memory(self, chains: int) -> None:
        needed = self._batch_bytes + chains * COPIES * self.centre.nbytes
        memory = check_memory(self._model, needed, f"{chains} chains with their batch")
        if chains * self._batch_bytes > memory.share(CHUNK_SHARE):
            self._together = False

    def next_batch(self) -> None:
        """From an endless run of shuffles: within a pass over the data, batches' errors cancel."""
        if self.batch_size == self.samples.size:
            return
        if len(self._waiting) < self.batch_size:
            shuffle = torch.randperm(self.samples.size, generator=self._rng)
            self._waiting = torch.cat([self._waiting, shuffle])
        self._batch = self.batch(self._waiting[: self.batch_size])
        self._waiting = self._waiting[self.batch_size :]

    def evaluate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self._together is not False:
            try:
                found = self._evaluate(positions, torch.vmap(self.output, (0, None)))
            except Exception:  # such as control flow on a value; a true fault is raised again below
                if self._together:
                    raise
                self._together = False
            else:
                self._together = True
                return found
        energies, gradients = zip(*(self._evaluate(x, self.output) for x in positions), strict=True)
        return torch.stack(energies), torch.stack(gradients)

    def output(self, position: Tensor, inputs: Any) -> Tensor:
        stand_ins, parts = dict(self._weights), (self.centre + position).split(self._sizes)
        for (p, mask), values in zip(self._free.items(), parts, strict=True):
            if mask is None:
                stand_ins[p] = values.view(p.shape).to(stand_ins[p].dtype)
            else:
                places = mask.flatten().cumsum(0).sub(1).clamp_min(0).view(p.shape)
                stand_ins[p] = values[places].to(stand_ins[p].dtype).where(mask, stand_ins[p])
        return self._run(stand_ins, inputs)

    @torch.no_grad()
    def batch(self, indices: Tensor) -> Batch:
        inputs, given = move_data_to_device(self.samples.read(indices), self.centre.device)
        reference = self._run(self._weights, inputs)
        if given is None:
            return Batch(inputs, reference, None, None)
        if (targets := shaped_for(reference, given, self.likelihood)) is None:
            raise MeasurementError(
                f"Targets of shape {tuple(given.shape)} and type {given.dtype} do not fit outputs "
                f"of shape {tuple(reference.shape)} under this likelihood."
            )
        if self.likelihood != "categorical" or targets.is_floating_point():
            return Batch(inputs, reference, targets, None)
        if (largest := int(targets.max())) >= (classes := reference.shape[-1]):
            raise MeasurementError(
                f"The targets have class {largest}, but the model has {classes}."
            )
        targets = targets_by_position(self._model, inputs, targets)
        return Batch(inputs, reference, targets, targets != IGNORED)

    def _run(self, stand_ins: Mapping[Tensor, Tensor], inputs: Any) -> Tensor:
        with Precision(torch.float32) if self._is_narrow else nullcontext():
            return _widened(output_of(self._model, stand_ins, inputs))

    def _evaluate(
        self, positions: Tensor, output: Callable[[Tensor, Any], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """For one position, or several."""
        positions, batch = positions.detach().requires_grad_(), self._batch
        if not (outputs := output(positions, batch.inputs)).requires_grad:
            raise MeasurementError("No gradient reaches the sampled parameters from the output.")
        divergences = divergence(batch.reference, outputs, self.likelihood)
        if batch.counted is not None:
            divergences = divergences * batch.counted
        scale = n_beta(self.samples.size) / self.batch_size
        energies = scale * divergences.flatten(positions.ndim - 1).sum(-1)
        return energies.detach(), torch.autograd.grad(energies.sum(), positions)[0]


def n_beta(size: int) -> float:
    """n times the inverse temperature `1 / log n`."""
    return size / math.log(size)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor
