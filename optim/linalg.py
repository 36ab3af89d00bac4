"""Eigendecompositions that do not end a run."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .sharing import arrived, shared


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor] | None:
    """`torch.linalg.eigh`, retried in float64; None if that fails too.

    Solvers can fail on low-rank input, above all on GPUs. Callers then keep their last result.
    """
    given = _where_it_is_fastest(matrices)
    for dtype in dict.fromkeys([given.dtype, torch.float64]):
        try:
            values, vectors = torch.linalg.eigh(given.to(dtype))
        except torch.linalg.LinAlgError:
            continue
        if values.isfinite().all() and vectors.isfinite().all():
            return values.to(matrices), vectors.to(matrices)
    return None


def shared_eigh(matrices: Tensor) -> tuple[Tensor, Tensor] | None:
    """`eigh`, with the matrices divided among the ranks if work is being shared."""

    def solve(packed: Tensor) -> Tensor:
        found = eigh(packed[:, 1:])
        return packed * torch.nan if found is None else torch.cat([found[0][:, None], found[1]], 1)

    # One more row for the eigenvalues, so that they travel with the vectors.
    packed = arrived(shared(solve, F.pad(matrices.flatten(0, -3), (0, 0, 1, 0))))
    packed = packed.unflatten(0, matrices.shape[:-2])
    return None if packed.isnan().any() else (packed[..., 0, :], packed[..., 1:, :])


def inverse_powers(
    matrices: Tensor, powers: Sequence[float], damping: float
) -> list[Tensor] | None:
    """`(M / mean eigenvalue + damping) ** -power` for each power. M is positive semi-definite."""
    if (found := eigh(matrices)) is None:
        return None
    values, vectors = found
    damped = relative(values)[..., None, :] + damping
    return [vectors * damped**-power @ vectors.mT for power in powers]


def relative(eigenvalues: Tensor) -> Tensor:
    """Each over their mean. Zeros, as behind a zero-initialised layer, all become 1."""
    mean = eigenvalues.mean(-1, keepdim=True)
    return torch.where(mean > 0, eigenvalues.clamp_min(0) / mean, 1)


def _where_it_is_fastest(matrices: Tensor) -> Tensor:
    """Above size 32, torch 2.11 gives CUDA one matrix at a time, in float32 to a slow solver."""
    size = matrices.shape[-1]
    if not matrices.is_cuda or torch.__version__ >= "2.12" or not 32 < size <= 512:
        return matrices
    return matrices.cpu() if size <= 128 else matrices.double()
