"""Prime Fourier Embeddings (arXiv 2606.23044), and the layers that go with them."""

import math
from collections.abc import Sequence

import torch
from sympy import isprime
from torch import Tensor, nn

from ..errors import ModelError

PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59)


class FourierEmbedding(nn.Module):
    """Integers [...] to `cos, sin(2 pi a / period)`, [..., rows, 2 * periods in a row].

    `a` is reduced by each period in integers first, so every int64 is embedded exactly.
    """

    periods: Tensor
    unit: Tensor

    def __init__(self, periods: Sequence[Sequence[int]]) -> None:
        super().__init__()
        if (longest := max(map(max, periods))) >= 2**63:
            raise ModelError(f"The period {longest} does not fit in 64 bits; lower the depth.")
        self.register_buffer("periods", torch.tensor(periods), persistent=False)
        self.register_buffer("unit", torch.ones(()), persistent=False)  # follows `.to(dtype)`
        self.rows, self.row_size = len(periods), 2 * len(periods[0])

    def forward(self, integers: Tensor) -> Tensor:
        turns = (integers[..., None, None] % self.periods).double() / self.periods
        angles = (2 * math.pi * turns).to(torch.promote_types(self.unit.dtype, torch.float32))
        return torch.stack([angles.cos(), angles.sin()], -1).flatten(-2).to(self.unit.dtype)


class PrimeFourierEmbedding(FourierEmbedding):
    """A row for each prime p, with the periods `p, p^2, ..., p^depth`."""

    def __init__(self, primes: Sequence[int] = PRIMES, depth: int = 3) -> None:
        if not primes or len({*primes}) < len(primes) or not all(map(isprime, primes)):
            raise ModelError(f"primes must be distinct prime numbers, not {list(primes)}.")
        if not 1 <= depth < 63:
            raise ModelError(f"depth must be from 1 to 62, not {depth}.")
        super().__init__([[prime ** (level + 1) for level in range(depth)] for prime in primes])


class EquivariantLinear(nn.Module):
    """The most general linear map of Fourier features that commutes with `a -> a + 1`.

    It is block diagonal: each (prime, depth) is turned and scaled on its own, like a complex
    number. The one exception is the period 2, whose sine is always zero.
    """

    def __init__(self, embedding: FourierEmbedding) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(*embedding.periods.shape, 2) / 2**0.5)

    def forward(self, features: Tensor) -> Tensor:
        (x, y), (a, b) = features.unflatten(-1, (-1, 2)).unbind(-1), self.weight.unbind(-1)
        return torch.stack([a * x - b * y, b * x + a * y], -1).flatten(-2)


class ShuffledEmbedding(nn.Module):
    """A control: the same features, dealt across the rows at random."""

    order: Tensor

    def __init__(self, embedding: FourierEmbedding) -> None:
        super().__init__()
        self.embedding, self.rows, self.row_size = embedding, embedding.rows, embedding.row_size
        self.register_buffer("order", torch.randperm(self.rows * self.row_size))

    def forward(self, integers: Tensor) -> Tensor:
        return self.embedding(integers).flatten(-2)[..., self.order].unflatten(-1, (self.rows, -1))


class LearnedEmbedding(nn.Module):
    """A control: a table of the same shape. Integers beyond it share one untrained entry."""

    def __init__(self, count: int, rows: int, row_size: int) -> None:
        super().__init__()
        if count > 10**6:
            raise ModelError(f"A learned table holds at most 1,000,000 integers, not {count:,}.")
        self.table = nn.Embedding(count + 1, rows * row_size)
        self.rows, self.row_size = rows, row_size

    def forward(self, integers: Tensor) -> Tensor:
        known = integers.clamp_max(self.table.num_embeddings - 1)
        return self.table(known).unflatten(-1, (self.rows, -1))


class RowNetwork(nn.Module):
    """The paper's network: one encoder reads each row of both operands, a classifier all rows.

    With `gated`, each period's sine and cosine pass through a learned gate that can close for good.
    """

    def __init__(
        self,
        embedding: FourierEmbedding | ShuffledEmbedding | LearnedEmbedding,
        num_classes: int,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.encoder = nn.Sequential(
            nn.Linear(2 * embedding.row_size, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()
        )
        periods = embedding.rows * embedding.row_size // 2
        self.gate_logits = nn.Parameter(torch.ones(periods)) if gated else None
        self.classifier = nn.Sequential(
            nn.Linear(32 * embedding.rows, 128), nn.ReLU(), nn.Linear(128, num_classes)
        )

    def forward(self, pairs: Tensor) -> Tensor:
        return self.classify(self.rows(pairs))

    def rows(self, pairs: Tensor) -> Tensor:
        """[batch, 2] to [batch, rows, both operands' features]."""
        return self.embedding(pairs).transpose(1, 2).flatten(2)

    def classify(self, rows: Tensor) -> Tensor:
        if self.gate_logits is not None:
            gates = self.gates().view(rows.shape[1], 1, -1, 1)  # [rows, operands, periods, 2]
            rows = rows * gates.expand(-1, 2, -1, 2).flatten(1)
        return self.classifier(self.encoder(rows).flatten(1))

    def gates(self) -> Tensor:
        """A gate that reaches 0 gets no gradient, and so stays closed."""
        assert self.gate_logits is not None
        return self.gate_logits.relu()
