"""Run someone's model for a measurement, and leave no trace of it."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.float)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside any DDP and `torch.compile` wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def call(model: nn.Module, stand_ins: Mapping[Tensor, Tensor], inputs: Any) -> Any:
    """The model's output with `stand_ins` for its parameters, and copies of its buffers.

    `inputs` is one argument, a tuple of positional ones, or a mapping of keywords.
    """
    tensors = {name: stand_ins.get(p, p.detach()) for name, p in model.named_parameters()}
    tensors |= {name: buffer.clone() for name, buffer in model.named_buffers()}
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = inputs if isinstance(inputs, tuple) else (inputs,), {}
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
    return functional_call(model, tensors, args, kwargs)


@contextmanager
def isolated(model: nn.Module, *, training: bool = False) -> Iterator[None]:
    """Eager, full-precision, seeded computation with autograd on; all put back afterwards."""
    device = next(model.parameters()).device
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # pyright: ignore[reportAttributeAccessIssue]
    backends.append(torch.backends.cudnn.conv)  # pyright: ignore[reportAttributeAccessIssue]
    with ExitStack() as stack:
        for module in model.modules():  # train flags, and whatever a forward pass caches
            stack.callback(_reset, vars(module), dict(vars(module)))
        for backend in backends:  # no TF32
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and the import is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))

        stack.callback(random.setstate, random.getstate())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        random.seed(0)
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        model.train(training)
        yield


class Precision(TorchFunctionMode):
    """Compute everything in `dtype`, even where a model casts to float32 by itself."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CASTS:
            return args[0].to(self.dtype)
        args, kwargs = tree_map(self._cast, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _cast(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.dtype)
        return self.dtype if isinstance(value, torch.dtype) and value in _FLOATS else value


def _reset(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(saved)
