"""A model run at generic weights, where no zero or identity can pass for a symmetry."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import GaugeError
from ..gauges import Gauge
from ..groups import expert_weights
from ..isolation import Precision, call, isolated, unwrap

# How closely outputs must agree after a gauge has moved the weights, relative to their size.
AGREEMENT = {torch.float64: 1e-10, torch.float32: 1e-4}
LARGEST_SCALE = {torch.float64: 1e4, torch.float32: 1e2}


class GenericModel:
    """Runs `model` on `inputs` with random stand-ins for its trainable parameters.

    Args:
        model: Never changed.
        inputs: Its example input.
        logits: Whether its main output feeds a softmax.
        dtype: The precision of the trials that confirm a gauge.
        gain: A stand-in matrix multiplies the size of its input by about this.
    """

    def __init__(
        self, model: nn.Module, inputs: Any, logits: bool, dtype: torch.dtype, gain: float
    ) -> None:
        if dtype not in AGREEMENT:
            raise GaugeError(f"Gauges are confirmed in float64 or float32, not {dtype}.")
        self.model, self.logits = unwrap(model), logits
        self.names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        self._inputs, self.dtype, self._gain = inputs, dtype, gain
        self._seeds = {p: seed for seed, p in enumerate(self.names) if p.requires_grad}
        uses = Counter[Tensor](p for m in self.model.modules() for p in m.parameters(recurse=False))
        embeddings = (m for m in self.model.modules() if isinstance(m, nn.Embedding))
        tables = (p for embedding in embeddings for p in embedding.parameters() if p.ndim > 1)
        self._tables = {table for table in tables if uses[table] == 1}  # a tied one is a head too
        self._experts = expert_weights(self.model)
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._expected: dict[bool, list[Tensor]] = {}

    def draw(
        self, dtype: torch.dtype, only: Iterable[Tensor] = ()
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each trainable parameter with its stand-in, the same at every call."""
        for parameter in only or self._seeds:
            rng = torch.Generator().manual_seed(self._seeds[parameter])
            if parameter in self._tables:  # of unit size, or attention is too flat to show heads
                centre, radius = 0.0, math.sqrt(3)
            elif "bias" in self.names[parameter] or parameter.ndim > 1:
                axes = parameter.shape[2 if parameter in self._experts else 1 :]
                fan_in = math.prod(axes) if parameter.ndim > 1 else 25
                centre, radius = 0.0, self._gain * math.sqrt(3 / max(1, fan_in))
            else:
                centre, radius = 0.8, 0.3
            values = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            values.uniform_(centre - radius, centre + radius, generator=rng)
            yield parameter, values.to(parameter.device, dtype)

    def outputs(self, stand_ins: Mapping[Tensor, Tensor], inputs: Any = None) -> list[Tensor]:
        """Every floating-point output, the main one first and as log-probabilities if `logits`."""
        inputs = self._inputs if inputs is None else inputs
        found = dict(_tensors(call(self.model, stand_ins, inputs)))
        if not found:
            raise GaugeError("The model returned no floating-point tensor.")
        main = min(found, key=lambda path: (path[-1:] != ("logits",), found[path].ndim == 0))
        first = found.pop(main)
        if self.logits and (first.ndim == 0 or first.shape[-1] < 2):
            raise GaugeError(
                f"logits=True needs classes on the output's last axis, but its shape is "
                f"{tuple(first.shape)}."
            )
        return [first.log_softmax(-1) if self.logits else first, *found.values()]

    def runs(self) -> bool:
        """Whether the model runs in its precision. In float32 it must."""
        try:
            self._prepare()
        except (RuntimeError, TypeError):  # no float64 kernel or device, or too little memory
            if self.dtype == torch.float32:
                raise
            return False
        return True

    def preserved_by(self, gauges: Sequence[Gauge]) -> bool:
        """Whether large moves along `gauges` leave the outputs alone, in eval and train mode.

        The two trials go in opposite directions, so every channel is scaled up in one of them.
        """
        touched = dict.fromkeys(block.parameter for gauge in gauges for block in gauge.blocks)
        if not self._expected:
            self._prepare()
        for training, sign in ((False, 1), (True, -1)):
            rng = torch.Generator().manual_seed(0)
            for gauge in gauges:
                gauge.randomize_(sign * math.log(LARGEST_SCALE[self.dtype]), rng, self._stand_ins)
            found = self.run(self._stand_ins, training)
            self._stand_ins.update(self.draw(self.dtype, touched))
            if not agree(found, self._expected[training], AGREEMENT[self.dtype]):
                return False
        return True

    def run(self, stand_ins: Mapping[Tensor, Tensor], training: bool = False) -> list[Tensor]:
        """`outputs` in its precision, without a graph."""
        with isolated(self.model, training=training), torch.no_grad(), Precision(self.dtype):
            return self.outputs(stand_ins)

    def _prepare(self) -> None:
        """Compute the outputs that a true gauge must leave alone."""
        self._stand_ins.update(self.draw(self.dtype))
        self._expected = {mode: self.run(self._stand_ins, mode) for mode in (False, True)}


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Whether each output is as expected, to `tolerance` times its largest entry."""

    def is_close(a: Tensor, b: Tensor) -> bool:
        size = float(b.nan_to_num(0, 0, 0).abs().max())  # masked logits are -inf in both
        return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=tolerance * size)

    return all(is_close(a, b) for a, b in zip(found, expected, strict=True))


def _tensors(output: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """The floating-point tensors in a nested output. Key-value caches turn with their heads."""
    if isinstance(output, Tensor):
        if output.is_floating_point() and output.numel():
            yield path, output
        return
    if isinstance(output, Mapping):
        items = output.items()
    elif isinstance(output, tuple | list):
        items = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    else:
        items = vars(output).items() if dataclasses.is_dataclass(output) else ()
    for key, value in items:
        if key != "past_key_values":
            yield from _tensors(value, (*path, key))
