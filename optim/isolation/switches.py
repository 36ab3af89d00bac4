"""The process's own state: torch's backend switches, and the global random generators."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_backends: Any = torch.backends
_cuda, _cudnn, _mkldnn = _backends.cuda, _backends.cudnn, _backends.mkldnn
# Parents first: an operation's `fp32_precision` reads as its parent's while it is "none".
_PARENTS = (_backends, _cudnn)
_OPERATIONS = (_cuda.matmul, _cudnn.conv, _cudnn.rnn, _mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn)
_ATTRIBUTES = (
    *((_cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *((_mkldnn, name) for name in ("enabled", "deterministic")),
    (_cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    (_cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    (_cuda.matmul, "allow_fp16_accumulation"),
)
_ACCESSORS: tuple[tuple[Callable[[], Any], Callable[[Any], None]], ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (_backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled),
    (
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
    ),
)


@contextmanager
def switches_restored() -> Iterator[None]:
    """Undo whatever is done to torch's switches within."""
    attributes = [getattr(owner, name) for owner, name in _ATTRIBUTES]
    values = [read() for read, _ in _ACCESSORS]
    precisions = _take_precisions()
    _set_precisions(*precisions)
    attention = {
        SDPBackend.MATH: _cuda.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: _cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: _cuda.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: _cuda.cudnn_sdp_enabled(),
    }
    try:
        with sdpa_kernel([backend for backend, enabled in attention.items() if enabled]):
            yield
    finally:
        _set_precisions(*precisions)
        for (owner, name), value in zip(_ATTRIBUTES, attributes, strict=True):
            if getattr(owner, name) != value:
                setattr(owner, name, value)
        for (read, write), value in zip(_ACCESSORS, values, strict=True):
            if read() != value:
                write(value)


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32 or bfloat16 within float32 products.

    torch has an older and a newer switch for this, and raises when the older one is read while they
    disagree. So both are set.
    """
    precisions = _take_precisions()
    try:
        _set_precisions("highest", False, ["none"] * len(_PARENTS) + ["ieee"] * len(_OPERATIONS))
        yield
    finally:
        _set_precisions(*precisions)


def is_precision_reduced() -> bool:
    return any(operation.fp32_precision in ("tf32", "bf16") for operation in _OPERATIONS)


def _take_precisions() -> tuple[str, bool, list[str]]:
    """The arguments for `_set_precisions` that bring back the present state, which this upsets."""
    owners, newer = (*_PARENTS, *_OPERATIONS), []
    for owner, in_effect in [(owner, owner.fp32_precision) for owner in owners]:
        # One that changes when its parents are cleared was inherited.
        newer.append(in_effect if owner.fp32_precision == in_effect else "none")
        owner.fp32_precision = "none"
    # With the newer switches cleared, torch objects only if cuDNN's older one allows TF32.
    try:
        cudnn_tf32 = _cudnn.allow_tf32
    except RuntimeError:
        cudnn_tf32 = True
    return torch.get_float32_matmul_precision(), cudnn_tf32, newer


def _set_precisions(matmul: str, cudnn_tf32: bool, newer: list[str]) -> None:
    torch.set_float32_matmul_precision(matmul)
    _cudnn.allow_tf32 = cudnn_tf32
    for owner, precision in zip((*_PARENTS, *_OPERATIONS), newer, strict=True):
        owner.fp32_precision = precision


@contextmanager
def random_state_restored(
    devices: Iterable[torch.device], seed: int | None = None
) -> Iterator[None]:
    """Undo what is drawn from Python, NumPy and torch within, after seeding them with `seed`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        accelerators = [device for device in devices if device.type in ("cuda", "mps", "xpu")]
        for device in accelerators:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        if seed is not None:
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if numpy:
                numpy.random.seed(seed)
            for device in accelerators:
                seeded = torch.Generator(device).manual_seed(seed)
                torch.get_device_module(device).set_rng_state(seeded.get_state(), device)
        yield
