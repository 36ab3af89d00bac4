"""Everything that a model holds, so that it can be put back."""

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from operator import is_
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

_ATOMS = frozenset([type(None), bool, int, float, str])
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_STATELESS_BASES = ("builtins", "abc", "typing")


class ModelState:
    """A context on leaving which a model holds the same objects as it did when this was made.

    That covers every attribute of every module, and what lies within lists, dicts, sets, arrays,
    random generators and objects of the model's own classes. A library's objects, such as a trainer
    or a logger, are not entered: other threads may be using them. Nor are hooks.
    """

    def __init__(self, model: nn.Module) -> None:
        self._packages = {_package(type(module)) for module in model.modules()} - {"torch"}
        self._containers: list[tuple[Any, list[Any]]] = []  # each with its contents
        self._tensors: list[Tensor] = []
        self._undo = ExitStack()
        seen: dict[int, object] = {}
        pending: list[object] = [model]
        while pending:
            value = pending.pop()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                pending.extend(self._save(value))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for container, contents in self._containers:
            now = _contents(container)
            if len(now) != len(contents) or not all(map(is_, now, contents)):
                _refill(container, contents)
        self._undo.close()

    def save_tensors(self) -> None:
        """Also put back each tensor's values, its gradient and whether it requires one."""
        for tensor in self._tensors:
            if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_meta:
                continue
            self._undo.callback(_restore_values, tensor, tensor.data, tensor.data.clone())
            if tensor.is_leaf and not tensor.is_inference():
                self._undo.callback(_restore_gradient, tensor, tensor.requires_grad, tensor.grad)

    def replace_tensors(self, substitute: Callable[[Tensor], Tensor]) -> None:
        """Put `substitute(tensor)` in each place where the model holds a tensor."""

        def replaced(value: Any) -> Any:
            if type(value) is tuple and any(isinstance(x, Tensor | tuple) for x in value):
                return tuple(map(replaced, value))
            return substitute(value) if isinstance(value, Tensor) else value

        for container, contents in self._containers:
            if isinstance(container, set):
                continue
            if isinstance(container, list | deque):
                entries = enumerate(contents)
            else:
                entries = _pairs(contents)
            for key, value in entries:
                if (new := replaced(value)) is not value:
                    container[key] = new

    def _save(self, value: Any) -> list[Any]:
        """Record what can change in `value` itself, and return the objects within it."""
        if isinstance(value, dict | list | set | deque):
            return self._save_container(value)
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, nn.Module):
            return self._save_module(value)
        elif hasattr(value, "__dict__") and self._is_own(type(value)):
            return [vars(value)]
        else:
            self._save_generator_or_array(value)
        return []

    def _save_container(self, container: Any) -> list[Any]:
        self._containers.append((container, contents := _contents(container)))
        return contents

    def _save_module(self, module: nn.Module) -> list[Any]:
        self._save_container(vars(module))
        within = []
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                self._save_container(value)
            else:
                within.append(value)
        if isinstance(module, torch.jit.ScriptModule):  # it keeps all of these outside Python
            self._undo.callback(setattr, module, "training", module.training)
            within += self._save_container(module._parameters)
            within += self._save_container(module._buffers)
            within += module.children()
        return within

    def _save_generator_or_array(self, value: Any) -> None:
        if isinstance(value, torch.Generator):
            self._undo.callback(value.set_state, value.get_state())
        elif type(value) is random.Random:
            self._undo.callback(value.setstate, value.getstate())
        elif _package(type(value)) == "numpy":
            numpy = sys.modules["numpy"]
            if type(value) is numpy.ndarray and value.flags.writeable:
                self._undo.callback(numpy.copyto, value, value.copy())
            elif isinstance(value, numpy.random.Generator):
                self._undo.callback(
                    setattr, value.bit_generator, "state", value.bit_generator.state
                )
            elif isinstance(value, numpy.random.RandomState):
                self._undo.callback(value.set_state, value.get_state(legacy=False))

    def _is_own(self, kind: type) -> bool:
        """Whether a class and its bases come from the user, or from the model's own library."""
        bases = [base for base in kind.__mro__ if _package(base) not in _STATELESS_BASES]
        own = [_package(b) in self._packages or not _is_library(b.__module__) for b in bases]
        return kind is SimpleNamespace or (bool(own) and all(own) and not issubclass(kind, type))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = file.startswith(_LIBRARIES) or "-packages" in file
    return installed or module.partition(".")[0] in sys.stdlib_module_names


def _contents(container: Any) -> list[Any]:
    """A sequence's entries, or a mapping's keys and values in turn."""
    if isinstance(container, list | set | deque):
        return list(container)
    return [part for item in container.items() for part in item]


def _pairs(contents: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(contents[::2], contents[1::2], strict=True)


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, list | set | deque | dict):
        container.clear()
    if isinstance(container, set):
        container.update(contents)
    elif isinstance(container, list | deque):
        container.extend(contents)
    else:
        for key, value in _pairs(contents):
            container[key] = value


def _restore_values(tensor: Tensor, storage: Tensor, values: Tensor) -> None:
    if not torch.equal(storage, values) and not torch.allclose(
        storage, values, 0, 0, equal_nan=True
    ):
        with torch.inference_mode(storage.is_inference()):
            storage.copy_(values)
    if tensor.data_ptr() != storage.data_ptr():
        tensor.data = storage


def _restore_gradient(tensor: Tensor, required: bool, grad: Tensor | None) -> None:
    tensor.requires_grad = required
    if tensor.grad is not grad:
        tensor.grad = grad
