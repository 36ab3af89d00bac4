"""Large float32 matrix products on a CPU through oneDNN.

torch sends them to MKL, which on AMD's processors runs at half of oneDNN's speed.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# In multiply-adds. Below these, watching every operation costs more than it saves.
SMALLEST_PASS = 10**8
SMALLEST_PRODUCT = 10**7


def fast_products(like: Tensor, multiply_adds: int) -> AbstractContextManager[Any]:
    """A context for a pass of about that much work, on tensors `like` this one."""
    is_possible = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if is_possible and like.is_cpu and multiply_adds >= SMALLEST_PASS:
        return _ThroughOneDNN()
    return nullcontext()


class _ThroughOneDNN(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default:
            left, right = args
            is_plain = all(x.dtype == torch.float32 and x.layout == torch.strided for x in args)
            if is_plain and left.is_cpu and left.numel() * right.shape[1] >= SMALLEST_PRODUCT:
                # A transposed first operand is copied, so let that be the smaller one.
                if not left.is_contiguous() and right.numel() < left.numel():
                    return _product(right.T, left.T).T.contiguous()
                return _product(left, right)
        return func(*args, **(kwargs or {}))


def _product(left: Tensor, right: Tensor) -> Tensor:
    right = right if right.T.is_contiguous() else right.contiguous()  # no gaps, and no repeats
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
