"""The spectrum of a second moment `X^T X`, whose rows X arrive a few at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .probe import ProbeBatch


class SecondMoment:
    """Keeps the rows themselves while they are fewer than the columns.

    `X X^T` is then the smaller matrix, and has the same non-zero eigenvalues.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self._width = width
        # A last column of ones brings the sums and the count into the Gram matrix.
        self._rows = torch.zeros(0, width + 1, dtype=torch.float64, device=device)
        self._gram: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        rows = F.pad(rows.reshape(-1, self._width), (0, 1), value=1).to(self._rows)
        self._rows = torch.cat([self._rows, rows]) if len(self._rows) else rows
        if self._gram is not None or len(self._rows) > self._width:
            self._fold_rows()

    def add_other_ranks(self, batch: ProbeBatch) -> None:
        if batch.ranks > 1:
            batch.total_(self._fold_rows())

    @property
    def count(self) -> int:
        return len(self._rows) if self._gram is None else int(self._gram[-1, -1])

    def eigenvalues(self, *, centred: bool) -> Tensor | None:
        """All `width` of them, falling, or None if an entry is not finite."""
        if self._gram is None:
            rows = self._rows[:, :-1]
            rows = rows - rows.mean(0) if centred else rows
            matrix = rows @ rows.T
        else:
            matrix, sums = self._gram[:-1, :-1], self._gram[-1, :-1]
            matrix = matrix - sums.outer(sums) / self.count if centred else matrix
        values = falling_eigenvalues(matrix)
        return None if values is None else F.pad(values, (0, self._width - len(values)))

    def _fold_rows(self) -> Tensor:
        rows, self._rows = self._rows, self._rows.new_zeros(0, self._width + 1)
        self._gram = rows.T @ rows if self._gram is None else self._gram.addmm_(rows.T, rows)
        return self._gram


def falling_eigenvalues(gram: Tensor) -> Tensor | None:
    """On the host, or None if an entry is not finite."""
    if not gram.isfinite().all():
        return None
    return torch.linalg.eigvalsh(gram).flip(0).clamp_min(0).cpu()
