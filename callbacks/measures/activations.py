"""Read a network's activations by name, and replace them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from ...optim.isolation import call, isolated
from ..errors import MeasurementError

Indices = int | Sequence[int] | Tensor
# What gaugelab, transformers and timm call an attention's output projection and its heads.
_PROJECTIONS = ("output", "o_proj", "c_proj", "out_proj", "proj", "dense")
_HEAD_COUNTS = ("heads", "num_heads", "num_attention_heads")


def activations(
    model: nn.Module, network: nn.Module, inputs: Any, names: Sequence[str]
) -> dict[str, Any]:
    """The outputs of modules of `network`, by default all, while `model` runs on `inputs`."""
    found: dict[str, Any] = {}

    def keep(name: str) -> Callable[..., None]:
        # A copy, since the next layer may work in place.
        return lambda _, __, out: found.update({name: tree_map_only(Tensor, Tensor.clone, out)})

    with isolated(model), torch.no_grad(), ExitStack() as hooks:
        for name in names or [name for name, _ in network.named_modules() if name]:
            hooks.enter_context(module_named(network, name).register_forward_hook(keep(name)))
        call(model, {}, inputs)
    return found


def attention_patterns(model: nn.Module, network: nn.Module, inputs: Any) -> dict[str, Tensor]:
    """Each softmax over [batch, heads, queries, keys], fused or not, by its attention's name."""
    watcher = _Patterns()
    with isolated(model), torch.no_grad(), ExitStack() as hooks:
        for name, module in network.named_modules():
            if name and not isinstance(module, nn.Softmax):
                enter = lambda *_, name=name: watcher.running.append(name)  # noqa: E731
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(watcher.leave))
        # Entered from inside, it sees each operation before `call` has rewritten it.
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: watcher.start()))
        hooks.enter_context(model.register_forward_hook(watcher.stop, always_call=True))
        call(model, {}, inputs)
    if not watcher.patterns:
        raise MeasurementError(f"{type(network).__name__} computes no attention pattern.")
    return watcher.patterns


def module_named(network: nn.Module, name: str) -> nn.Module:
    modules = {name: module for name, module in network.named_modules() if name}
    if name not in modules:
        close = get_close_matches(name, modules, 3, cutoff=0)
        raise MeasurementError(f"The network has no module {name!r}. The nearest are {close}.")
    return modules[name]


@dataclass(frozen=True)
class Site:
    """Some entries of one activation.

    Attributes:
        name: The module's, for messages.
        module: The activation is its output; with `heads`, it is its input.
        heads: The attention's number of heads, and those that are chosen.
        units: Entries of the last axis.
        positions: Entries of the second axis.
        index: Any index, in place of the others.
    """

    name: str
    module: nn.Module
    heads: tuple[int, Indices] | None
    units: Indices | None
    positions: Indices | None
    index: Any

    @classmethod
    def named(
        cls,
        network: nn.Module,
        name: str,
        heads: Indices | None = None,
        units: Indices | None = None,
        positions: Indices | None = None,
        index: Any = None,
    ) -> "Site":
        module = module_named(network, name)
        if index is not None and any(x is not None for x in (heads, units, positions)):
            raise MeasurementError("Give `index` alone, or else `heads`, `units` and `positions`.")
        if type(module).forward is nn.Module.forward:
            raise MeasurementError(f"{name} only holds other modules. Name one of them.")
        if heads is None:
            return cls(name, module, None, units, positions, index)
        children = dict(module.named_children())
        projection = next((children[n] for n in _PROJECTIONS if n in children), None)
        owners = (module, getattr(module, "config", None))
        counts = (getattr(owner, n, None) for owner in owners for n in _HEAD_COUNTS)
        count = next((count for count in counts if isinstance(count, int)), None)
        if projection is None or count is None or "mlp" in name.rpartition(".")[2]:
            raise MeasurementError(f"`heads` needs an attention module, and {name} is not one.")
        return cls(name, projection, (count, heads), units, positions, index)

    def read(self, model: nn.Module, inputs: Any) -> Tensor:
        """The whole activation, while `model` runs on `inputs`."""
        seen: list[Tensor] = []
        with isolated(model), torch.no_grad(), self._hook(lambda x: seen.append(x.clone()) or x):
            call(model, {}, inputs)
        if len(seen) != 1:
            raise MeasurementError(f"{self.name} ran {len(seen)} times in one pass, and not once.")
        return seen[0]

    @contextmanager
    def replaced_by(self, values: Tensor) -> Iterator[None]:
        """Within this context, the chosen entries are those of `values`."""

        def replace(x: Tensor) -> Tensor:
            fits = values.shape[1:] == x.shape[1:] and values.shape[:1] in ((1,), x.shape[:1])
            if values.ndim and not fits:
                raise MeasurementError(
                    f"{self.name} is {list(x.shape)} on these inputs, and was "
                    f"{list(values.shape)} on those that it was read from."
                )
            return torch.where(self._mask(x), values.to(x), x)

        with self._hook(replace):
            yield

    def _hook(self, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
        def on_first(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor) else (change(value[0]), *value[1:])

        if self.heads:
            return self.module.register_forward_pre_hook(lambda _, args: on_first(args))
        return self.module.register_forward_hook(lambda _, __, output: on_first(output))

    def _mask(self, x: Tensor) -> Tensor:
        if self.index is not None:
            mask = torch.zeros_like(x, dtype=torch.bool)
            mask[self.index] = True
            return mask
        mask = torch.ones((), dtype=torch.bool)
        if (self.units is not None and x.ndim > 3) or (self.positions is not None and x.ndim != 3):
            raise MeasurementError(
                f"{self.name} is {list(x.shape)}, and not [batch, positions, units]. Give `index`."
            )
        if self.heads:
            count, heads = self.heads
            mask = self._chosen(heads, count, "heads").repeat_interleave(x.shape[-1] // count)
        if self.units is not None:
            mask = mask & self._chosen(self.units, x.shape[-1], "units")
        if self.positions is not None:
            mask = mask & self._chosen(self.positions, x.shape[1], "positions")[:, None]
        return mask.to(x.device)

    def _chosen(self, indices: Indices, count: int, what: str) -> Tensor:
        chosen = torch.zeros(count, dtype=torch.bool)
        try:
            chosen[indices.cpu() if isinstance(indices, Tensor) else np.array(indices, int)] = True
        except IndexError:
            raise MeasurementError(
                f"{self.name} has {count} {what}: {indices} is beyond."
            ) from None
        return chosen


class _Patterns(TorchFunctionMode):
    """Keeps each pattern under the name of the innermost module that is running."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[str] = []
        self.patterns: dict[str, Tensor] = {}

    def start(self) -> None:
        self.__enter__()

    def stop(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:  # the pattern is what it makes of an identity
            queries, keys, values, *rest = args
            identity = torch.eye(keys.shape[-2]).to(values).expand(*values.shape[:-1], -1)
            self.patterns[self.running[-1]] = func(queries, keys, identity, *rest, **kwargs or {})
        elif func in (F.softmax, torch.softmax, Tensor.softmax) and result.ndim == 4:
            self.patterns[self.running[-1]] = result
        return result
