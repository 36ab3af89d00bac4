"""The largest eigenvalues of a positive semi-definite operator, and the distribution of all.

Lanczos's iteration from one vector finds one copy of each eigenvalue, and its residuals say only
that *some* eigenvalue lies near each result. So once it has converged, a second iteration from a
new random vector looks for a large eigenvalue outside the basis. What it finds joins the basis.
When it finds nothing, each result's rank is known, and the bounds hold.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .krylov import Krylov, Operator, project_off_

MISS_PROBABILITY = 1e-3  # at most, that the search overlooks an eigenvalue just above its ceiling


class Eigenvalues(NamedTuple):
    eigenvalues: Tensor  # the top k, falling, each as often as it is repeated
    residuals: Tensor  # an upper bound on the error of each; infinite if none was established
    basis: list[Tensor]  # orthonormal, in blocks of rows
    trace: float  # of the operator within that basis


def lanczos(
    operator: Operator, like: Tensor, k: int, tolerance: float, max_vectors: int, seed: int = 0
) -> Eigenvalues:
    """The top `k` eigenvalues, each to `tolerance` times its value or to the operator's round-off.

    About `max_vectors` vectors shaped `like` are kept at a time.
    """
    krylov, rng, k = Krylov(operator, like), torch.Generator().manual_seed(seed), min(k, len(like))
    patience = 500 + 50 * k  # products for one convergence, or for one search
    residuals = torch.full((k,), math.inf, dtype=torch.float64)
    for _ in range(10 + 4 * k):  # each round adds an eigenvalue, which a later one may displace
        if not _converge(krylov, k, tolerance, max_vectors, patience, rng):
            break
        values, vectors = krylov.ritz()
        ceiling = _ceiling(krylov, values[:k], tolerance)
        is_clear, missed = _search_above(krylov, k, ceiling, patience, rng)
        if is_clear:
            bounds = _error_bounds(values[:k], krylov.coupling @ vectors[:, :k], ceiling)
            residuals = bounds + krylov.noise + krylov.asymmetry
        if missed is None:
            break
        krylov.start(missed)
    values = krylov.ritz()[0][:k].clamp_min(0)
    return Eigenvalues(values, residuals, krylov.basis, float(krylov.projection.trace()))


def quadrature(operator: Operator, like: Tensor, steps: int, seed: int) -> tuple[Tensor, Tensor]:
    """Up to `steps` values, falling, and the share of a random vector's energy at each."""
    krylov = Krylov(operator, like)
    krylov.start(_random(like, torch.Generator().manual_seed(seed)))
    while len(krylov) < steps and len(krylov.frontier):
        krylov.expand(torch.ones(1))
    values, vectors = krylov.ritz()
    return values.clamp_min(0), vectors[0].square()


def _converge(
    krylov: Krylov, k: int, tolerance: float, max_vectors: int, patience: int, rng: torch.Generator
) -> bool:
    """Grow the basis until its top `k` Ritz values are accurate, supposing that none is missing."""
    while len(krylov) < k:
        if len(krylov.frontier):
            krylov.expand(torch.ones(1))
        else:
            krylov.start(_random(krylov.frontier, rng))
    for _ in range(patience):
        if len(krylov) + len(krylov.frontier) >= max_vectors and len(krylov) > k + 4:
            krylov.compress((len(krylov) + k) // 2)
        values, vectors = (part[..., :k] for part in krylov.ritz())
        residuals = krylov.coupling @ vectors  # [frontier, k]
        allowed = tolerance * values.clamp_min(0) + 2 * krylov.noise
        bounds = _error_bounds(values, residuals, _ceiling(krylov, values, tolerance))
        if not len(residuals) or (bounds <= allowed).all():
            return True
        krylov.expand(residuals[:, (residuals.norm(dim=0) / allowed).argmax()])
    return False


def _ceiling(krylov: Krylov, top: Tensor, tolerance: float) -> float:
    """What nothing beside the top values may exceed. A copy of the last one lies just below it."""
    return max(0.0, float(top[-1])) * (1 + tolerance / 4) + krylov.noise


def _error_bounds(values: Tensor, residuals: Tensor, ceiling: float) -> Tensor:
    """How far each Ritz value can be from the eigenvalue of its rank.

    It is no larger than that eigenvalue. And if A is at most `ceiling` outside these Ritz vectors,
    then A is at most `[[diag(values), R^T], [R, ceiling]]`, and so are its eigenvalues, in order.
    """
    bound = F.pad(values, (0, len(residuals)), value=ceiling).diag()
    bound[len(values) :, : len(values)] = residuals
    upper = torch.linalg.eigvalsh(bound).flip(0)[: len(values)]
    return torch.maximum(upper - values, residuals.norm(dim=0))


def _search_above(
    krylov: Krylov, k: int, ceiling: float, patience: int, rng: torch.Generator
) -> tuple[bool, Tensor | None]:
    """Whether A is below `ceiling` outside its top `k` Ritz vectors, or a witness that it is not.

    That holds if it does for the Schur complement S of the other Ritz vectors, which acts outside
    the whole basis and is usually far smaller. Lanczos on S gives orthonormal polynomials p_j.
    While all are positive at `ceiling`, the start has a share of at most `1 / sum(p_j(ceiling)^2)`
    above it (Chebyshev, Markov and Stieltjes). A random start in n dimensions has a share below
    `e^2 / n` in a given direction with a probability below e.
    """
    basis, frontier = krylov.basis, krylov.frontier
    dimension = frontier.shape[1] - len(krylov)
    if not dimension:
        return True, None
    values, vectors = (part[..., k:] for part in krylov.ritz())
    others = krylov.coupling @ vectors
    schur = ((others / (ceiling - values)) @ others.T).to(frontier)  # [frontier, frontier]

    current = _random(frontier, rng)
    current /= project_off_(current, basis)[1]
    previous, witness = current, current.clone()  # the witness is sum(p_j(ceiling) q_j)
    beta, p_previous, p, kernel = 0.0, 0.0, 1.0, 1.0
    for _ in range(patience):
        product = krylov.operator(current)
        if len(frontier):
            product.addmv_(frontier.T, schur @ (frontier @ current))
        alpha = float(product @ current)
        p_previous, p = p, (ceiling - alpha) * p - beta * p_previous
        if p < 0:  # the witness's Rayleigh quotient exceeds the ceiling
            return False, witness
        product.sub_(current, alpha=alpha).sub_(previous, alpha=beta)
        beta = project_off_(product, basis)[1]
        if p**2 >= beta**2 * (dimension / MISS_PROBABILITY**2 - kernel):
            return True, None
        previous, current, p = current, product.div_(beta), p / beta
        kernel += p**2
        witness.add_(current, alpha=p)
    return False, None


def _random(like: Tensor, rng: torch.Generator) -> Tensor:
    return torch.randn(like.shape[-1], generator=rng).to(like)
