"""An orthonormal basis that grows by products with a symmetric operator."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Operator = Callable[[Tensor], Tensor]  # must return a new tensor

_BLOCK = 16  # basis vectors allocated at a time
_PIECE = 2**20  # entries of a vector at a time: a whole copy would be as large as the model


class Krylov:
    """Keeps `A V = V H + W C`, for a basis V and a frontier W that are orthonormal together.

    With one vector in the frontier this is Lanczos's iteration, and H is tridiagonal. Each further
    starting vector widens the frontier by one.

    Attributes:
        projection: H, [basis, basis].
        coupling: C, [frontier, basis]. A Ritz vector `V y` has the residual `W C y`.
        frontier: W, as rows.
        asymmetry: The largest `|V^T A v - (A V)^T v|` so far, which measures A's own round-off.
    """

    def __init__(self, operator: Operator, like: Tensor) -> None:
        self.operator, self._blocks = operator, list[Tensor]()
        self.projection = self.coupling = torch.zeros(0, 0, dtype=torch.float64)
        self.frontier = like.new_empty(0, len(like))
        self.asymmetry = self._scale = 0.0

    def __len__(self) -> int:
        return len(self.projection)

    @property
    def basis(self) -> list[Tensor]:
        """V, in blocks of rows."""
        return [block[: len(self) - number * _BLOCK] for number, block in enumerate(self._blocks)]

    @property
    def noise(self) -> float:
        """The size below which a product is round-off."""
        return 10 * torch.finfo(self.frontier.dtype).eps * self._scale

    def ritz(self) -> tuple[Tensor, Tensor]:
        """H's eigenvalues, falling, and its eigenvectors as columns."""
        values, vectors = torch.linalg.eigh(self.projection)
        return values.flip(0), vectors.flip(1)

    def start(self, vector: Tensor) -> None:
        """Take `vector`'s part outside the basis into the basis. This overwrites `vector`."""
        floor = 10 * torch.finfo(vector.dtype).eps * norm(vector)
        self.expand(self._widen(vector, floor)[len(self) :])

    def expand(self, direction: Tensor) -> None:
        """Move the vector `W direction` from the frontier to the basis, with one product."""
        if len(direction) > 1:
            rotation = torch.linalg.qr(direction[:, None], mode="complete").Q.T
            self.frontier = rotation.to(self.frontier) @ self.frontier
            self.coupling = rotation @ self.coupling
        size, known = len(self), self.coupling[0]
        if size == _BLOCK * len(self._blocks):
            self._blocks.append(self.frontier.new_empty(_BLOCK, self.frontier.shape[1]))
        current = self._blocks[-1][size % _BLOCK].copy_(self.frontier[0])
        self.frontier, self.coupling = self.frontier[1:], F.pad(self.coupling[1:], (0, 1))
        self.projection = F.pad(self.projection, (0, 1, 0, 1))
        self.projection[size, :size] = self.projection[:size, size] = known

        product = self.operator(current)
        self._scale = max(self._scale, norm(product))
        self.projection[size, size] = alpha = float(product @ current)
        product.sub_(current, alpha=alpha)  # what is known first, so that one pass usually serves
        for index in known.nonzero()[:, 0].tolist():
            product.sub_(self._blocks[index // _BLOCK][index % _BLOCK], alpha=float(known[index]))
        coordinates = self._widen(product, self.noise)
        self.projection[size, size] += coordinates[size]
        self.coupling[:, size] = coordinates[size + 1 :]
        self.asymmetry = max(self.asymmetry, float(coordinates[:size].norm()))

    def compress(self, size: int) -> None:
        """Keep only the top `size` Ritz vectors: a thick restart."""
        values, vectors = self.ritz()
        kept = vectors[:, :size].T.to(self.frontier)
        for pieces in zip(*(rows.split(_PIECE // _BLOCK, 1) for rows in self.basis), strict=True):
            for piece, rows in zip(pieces, (kept @ torch.cat(pieces)).split(_BLOCK), strict=False):
                piece[: len(rows)] = rows
        self.projection, self.coupling = values[:size].diag(), self.coupling @ vectors[:, :size]
        del self._blocks[math.ceil(size / _BLOCK) :]

    def _widen(self, vector: Tensor, floor: float) -> Tensor:
        """`vector`'s coordinates in V and W, once W has taken in any remainder above `floor`."""
        coordinates, rest = project_off_(vector, [*self.basis, self.frontier])
        if rest <= floor:
            return coordinates
        row = vector.div_(rest)[None]
        self.frontier = torch.cat([self.frontier, row]) if len(self.frontier) else row
        self.coupling = F.pad(self.coupling, (0, 0, 0, 1))
        return F.pad(coordinates, (0, 1), value=rest)


def project_off_(vector: Tensor, basis: list[Tensor]) -> tuple[Tensor, float]:
    """Remove `vector`'s part in `basis`. Returns that part's coordinates, and the rest's norm.

    A pass that cancels most of the vector leaves round-off in the basis, and is then repeated.
    """
    rest, coordinates = norm(vector), torch.zeros(sum(map(len, basis)), dtype=torch.float64)
    for _ in range(2):
        parts = []
        for rows in basis:
            parts.append(rows @ vector)
            if len(rows):
                vector.addmv_(rows.T, parts[-1], alpha=-1)
        coordinates += torch.cat(parts).cpu()
        before, rest = rest, norm(vector)
        if rest > before / 2:
            break
    return coordinates, rest


def norm(vector: Tensor) -> float:
    """Summed in float64, piece by piece."""
    return math.hypot(*torch.stack([p.double().norm() for p in vector.split(_PIECE)]).tolist())
