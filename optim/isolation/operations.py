"""How each of a model's operations is carried out while it is measured."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from .switches import full_precision, is_precision_reduced, switches_restored

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.float)
# Their fused kernels have no second derivative, and cuDNN's RNNs have no first in eval mode.
_FUSED = frozenset(
    [
        *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
        *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    ]
)


class ReferenceKernels(TorchFunctionMode):
    """Unfused kernels in the tensors' own precision, whichever the model asks for.

    The model still reads back the switches that it sets: they are overruled an operation at a time.

    Args:
        stand_ins: For parameters that reach an operation all the same, as from a closure.
    """

    def __init__(self, stand_ins: Mapping[Tensor, Tensor]) -> None:
        super().__init__()
        self._stand_ins = {id(parameter): stand_in for parameter, stand_in in stand_ins.items()}
        self._devices = {"cpu", *(parameter.device.type for parameter in stand_ins)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [self._stand_ins.get(id(value), value) for value in args]
        kwargs = {key: self._stand_ins.get(id(v), v) for key, v in (kwargs or {}).items()}
        if func in _FUSED:
            with _unfused():
                return self._without_autocast(func, args, kwargs)
        if is_precision_reduced():
            with full_precision():
                return self._without_autocast(func, args, kwargs)
        return self._without_autocast(func, args, kwargs)

    def _without_autocast(self, func: Any, args: Any, kwargs: Any) -> Any:
        if casting := [device for device in self._devices if torch.is_autocast_enabled(device)]:
            try:
                for device in casting:
                    torch.set_autocast_enabled(device, False)
                return func(*args, **kwargs)
            except torch.OutOfMemoryError:  # a result must not depend on what memory is free
                raise
            except RuntimeError:  # the model relies on autocast to reconcile its dtypes
                pass
            finally:
                for device in casting:
                    torch.set_autocast_enabled(device, True)
        return func(*args, **kwargs)


@contextmanager
def _unfused() -> Iterator[None]:
    with switches_restored(), full_precision(), sdpa_kernel(SDPBackend.MATH):
        torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = False  # pyright: ignore[reportAttributeAccessIssue]
        yield


class Precision(TorchFunctionMode):
    """Compute everything in `dtype`, even where a model casts to float32 by itself.

    Args:
        dtype: The precision of every floating-point tensor.
        fallback: The precision of an operation that has no kernel for `dtype`. Without one, such
            an operation raises.
    """

    def __init__(self, dtype: torch.dtype, fallback: torch.dtype | None = None) -> None:
        super().__init__()
        self.dtype, self._fallback = dtype, fallback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CASTS:
            return args[0].to(self.dtype)
        try:
            args, kwargs = _cast((args, kwargs or {}), self.dtype)
            result = func(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            name = getattr(func, "__name__", "")
            in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if self._fallback is None or in_place:  # it would write to a copy
                raise
            args, kwargs = _cast((args, kwargs), self._fallback)
            return _cast(func(*args, **kwargs), self.dtype)
        # A tensor from `torch.zeros` is cast now, or later writes to it would go to a copy.
        return _cast_one(result, self.dtype) if isinstance(result, Tensor) else result


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map(lambda value: _cast_one(value, dtype), values)


def _cast_one(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(dtype)
    return dtype if isinstance(value, torch.dtype) and value in _FLOATS else value
