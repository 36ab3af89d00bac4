"""Eigendecompositions that do not end a run."""

import torch
from torch import Tensor


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor] | None:
    """`torch.linalg.eigh`, retried in float64; None if that fails too.

    Solvers can fail on low-rank input, above all on GPUs. Callers then keep their last result.
    """
    for dtype in dict.fromkeys([matrices.dtype, torch.float64]):
        try:
            values, vectors = torch.linalg.eigh(matrices.to(dtype))
        except torch.linalg.LinAlgError:
            continue
        if values.isfinite().all() and vectors.isfinite().all():
            return values.to(matrices.dtype), vectors.to(matrices.dtype)
    return None


def inverse_root(matrices: Tensor, root: int, damping: float) -> Tensor | None:
    """`(M / mean eigenvalue + damping) ** (-1 / root)` for positive semi-definite M."""
    if (found := eigh(matrices)) is None:
        return None
    values, vectors = found
    mean = values.mean(-1, keepdim=True)
    # A matrix that is still zero, as behind a zero-initialised layer, must not amplify anything.
    relative = torch.where(mean > 0, values.clamp_min(0) / mean, 1)
    powers = (relative + damping) ** (-1 / root)
    return vectors * powers[..., None, :] @ vectors.mT
