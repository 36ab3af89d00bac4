"""The largest eigenvalues of a positive semi-definite operator."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Krylov(NamedTuple):
    eigenvalues: Tensor  # the top k, falling
    residuals: Tensor  # an upper bound on the error of each
    shares: Tensor  # of the starting vector's energy, at each
    basis: list[Tensor]  # orthonormal, in blocks of rows
    trace: float  # of the operator within that basis


_BLOCK = 16  # basis vectors allocated at a time


def lanczos(
    operator: Callable[[Tensor], Tensor],
    like: Tensor,
    k: int,
    tolerance: float,
    max_steps: int,
    seed: int = 0,
) -> Krylov:
    """Iterate until each of the top `k` has a residual below `tolerance` times its value.

    Like every single-vector method, this may list an exactly repeated eigenvalue too few times.
    """
    rng = torch.Generator().manual_seed(seed)
    eps, steps = torch.finfo(like.dtype).eps, min(max_steps, len(like))
    blocks: list[Tensor] = []
    basis: list[Tensor] = []
    tridiagonal = torch.zeros(steps + 1, steps + 1, dtype=torch.float64)
    values = residuals = shares = tridiagonal[0, :0]
    vector = None
    for step in range(steps):
        restarted = vector is None
        if vector is None:
            vector = project_off(torch.randn(len(like), generator=rng).to(like), basis)
        if step % _BLOCK == 0:
            blocks.append(like.new_empty(_BLOCK, len(like)))
        current = torch.div(vector, vector.norm(), out=blocks[-1][step % _BLOCK])
        basis = [*blocks[:-1], blocks[-1][: step % _BLOCK + 1]]

        vector = operator(current)
        tridiagonal[step, step] = float(vector @ current)
        vector = project_off(vector, basis)
        beta = float(vector.double().norm())
        ritz, vectors = torch.linalg.eigh(tridiagonal[: step + 1, : step + 1])
        values, residuals = ritz.flip(0)[:k].clamp_min(0), beta * vectors[-1].flip(0)[:k].abs()
        shares = vectors[0].flip(0)[:k].square()
        noise = 10 * eps * float(values[0])

        if beta > noise:
            tridiagonal[step + 1, step] = beta
            if (
                len(values) == k
                and not restarted
                and (residuals <= tolerance * values + noise).all()
            ):
                break
        elif restarted and tridiagonal[step, step] <= noise:  # nothing is left outside the basis
            break
        else:  # an invariant subspace, which may hide repeats of its eigenvalues
            vector = None
    padding = (0, min(k, len(like)) - len(values))
    values, residuals, shares = (
        torch.nn.functional.pad(x, padding) for x in (values, residuals, shares)
    )
    return Krylov(values, residuals, shares, basis, float(tridiagonal.trace()))


def project_off(vector: Tensor, basis: list[Tensor]) -> Tensor:
    """`vector` without its part in `basis`. One pass is not enough in float32; two are."""
    for rows in basis * 2:
        vector = vector - (rows @ vector) @ rows
    return vector
