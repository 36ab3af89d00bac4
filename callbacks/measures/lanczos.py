"""The largest eigenvalues of a positive semi-definite operator."""

import math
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

    `operator` must return a new tensor. Like every single-vector method, this may list an exactly
    repeated eigenvalue too few times.
    """
    rng = torch.Generator().manual_seed(seed)
    eps, steps = torch.finfo(like.dtype).eps, min(max_steps, len(like))
    blocks: list[Tensor] = []
    basis: list[Tensor] = []
    tridiagonal = torch.zeros(steps + 1, steps + 1, dtype=torch.float64)
    values = residuals = shares = tridiagonal[0, :0]
    vector, beta, previous = None, 0.0, like
    for step in range(steps):
        restarted = vector is None
        if vector is None:
            vector = torch.randn(len(like), generator=rng).to(like)
            beta = project_off_(vector, basis)
        if step % _BLOCK == 0:
            blocks.append(like.new_empty(_BLOCK, len(like)))
        current = torch.div(vector, beta, out=blocks[-1][step % _BLOCK])
        basis = [*blocks[:-1], blocks[-1][: step % _BLOCK + 1]]

        vector = operator(current)
        tridiagonal[step, step] = alpha = float(vector @ current)
        vector.sub_(current, alpha=alpha)  # the recurrence first, so that one pass usually serves
        if not restarted:
            vector.sub_(previous, alpha=beta)
        beta, previous = project_off_(vector, basis), current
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


def project_off_(vector: Tensor, basis: list[Tensor]) -> float:
    """Take `vector`'s part in `basis` out of it, and return the norm of the rest.

    A pass that cancels most of the vector leaves round-off in the basis, and is then repeated.
    """
    norm = _norm(vector)
    for _ in range(2):
        for rows in basis:
            vector.addmv_(rows.T, rows @ vector, alpha=-1)
        before, norm = norm, _norm(vector)
        if norm > before / 2:
            break
    return norm


def _norm(vector: Tensor) -> float:
    """Summed in float64, piece by piece: a whole copy would be as large as the model."""
    return math.hypot(*torch.stack([p.double().norm() for p in vector.split(2**20)]).tolist())
