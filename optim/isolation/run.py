"""The context in which a model is measured, and one forward pass within it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .operations import ReferenceKernels
from .recomputation import refuse_recomputation, without_recomputation
from .state import ModelState
from .switches import full_precision, random_state_restored, switches_restored


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside any DDP and `torch.compile` wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


@contextmanager
def standard_modes(model: nn.Module) -> Iterator[None]:
    """Eager, full-precision, seeded computation with autograd on, whatever the caller has set."""
    devices = _devices(model)
    with ExitStack() as stack:
        stack.enter_context(switches_restored())
        stack.enter_context(full_precision())
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and the import is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {"cpu", *(device.type for device in devices)}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(random_state_restored(devices, seed=0))
        yield


@contextmanager
def isolated(model: nn.Module, *, training: bool = False) -> Iterator[None]:
    """`standard_modes` with the model in eval or train mode. All that it holds is then put back.

    This keeps a copy of the weights: a forward pass, or even `eval()`, may write to them.
    """
    with standard_modes(model), ModelState(model) as state:
        state.save_tensors()
        model.train(training)
        yield


def call(model: nn.Module, stand_ins: Mapping[Tensor, Tensor], inputs: Any) -> Any:
    """The model's output with `stand_ins` for its parameters. Use it within `isolated`.

    `inputs` is one argument, a tuple of positional ones, or a mapping of keywords. The model works
    on copies of them and of its buffers, so every call starts from the same state. The output's
    graph is complete: differentiating it, once or twice, does not run the model again.
    """
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = inputs if isinstance(inputs, tuple) else (inputs,), {}
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
    parameters: dict[Tensor, Tensor] = {p: p.detach() for p in model.parameters()}
    parameters |= stand_ins  # a buffer can have one too
    # Autograd cannot save what was made in inference mode.
    parameters |= {p: value.clone() for p, value in parameters.items() if value.is_inference()}

    @cache  # what is tied stays tied
    def substitute(tensor: Tensor) -> Tensor:
        return parameters[tensor] if tensor in parameters else tensor.detach().clone()

    with (
        random_state_restored(_devices(model)),
        switches_restored(),
        without_recomputation(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        ModelState(model) as state,
    ):
        state.replace_tensors(substitute)
        with ReferenceKernels(parameters):
            output = model(*args, **kwargs)
    refuse_recomputation(output)
    return output


def _devices(model: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}
