"""Modular addition from fixed Fourier features, one row for each prime."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from sympy import factorint
from torch import Tensor

from .base import GaugedModule, Scores
from .errors import ModelError
from .networks.fourier import (
    PRIMES,
    FourierEmbedding,
    LearnedEmbedding,
    PrimeFourierEmbedding,
    RowNetwork,
    ShuffledEmbedding,
)


class PrimeRows(GaugedModule):
    """The row network of the Prime Fourier Embeddings paper.

    Args:
        num_classes: The modulus. The command takes this and the next from the data.
        vocab_size: Operands in training are below this.
        embedding: `prime`, or a control: its features `shuffled` across rows, a `learned` table of
            its shape, or `base10` periods from 10 to 1,000,000.
        primes: One row for each.
        depth: Powers of each prime in its row.
        sparsity: The weight of an L1 penalty on gates over the periods; 0 is the paper's network,
            without gates. The penalty does not know which rows are factors.
        sparsity_start: The step at which that penalty begins.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    network: RowNetwork

    def __init__(
        self,
        num_classes: int,
        vocab_size: int,
        embedding: Literal["prime", "shuffled", "learned", "base10"] = "prime",
        primes: Sequence[int] = PRIMES,
        depth: int = 3,
        sparsity: float = 0.0,
        sparsity_start: int = 0,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        if not sparsity >= 0:
            raise ModelError(f"sparsity must not be negative, but is {sparsity}.")
        features = PrimeFourierEmbedding(primes, depth)
        self.row_names = [str(prime) for prime in primes]
        self.factor_rows = [num_classes % prime == 0 for prime in primes]
        if embedding in ("prime", "shuffled"):
            _check_expressible(num_classes, primes, depth)
        if embedding == "shuffled":
            features = ShuffledEmbedding(features)
        elif embedding == "learned":
            features = LearnedEmbedding(vocab_size, features.rows, features.row_size)
        elif embedding == "base10":
            features = FourierEmbedding([[10, 10**2, 10**3], [10**4, 10**5, 10**6]])
            self.row_names, self.factor_rows = ["low", "high"], [False, False]
        self.network = RowNetwork(features, num_classes, gated=sparsity > 0)
        self._sparsity, self._sparsity_start = sparsity, sparsity_start

    def example_input(self) -> Tensor:
        return torch.arange(16, device=self.device).view(8, 2) ** 2

    def train_score(self, batch: Any) -> Scores:
        scores = self.score(batch)
        if self._sparsity and self.global_step >= self._sparsity_start:
            scores["loss"] = scores["loss"] + self._sparsity * self.network.gates().mean()
        return scores

    def rows(self, pairs: Tensor) -> Tensor:
        return self.network.rows(pairs)

    def classify_rows(self, rows: Tensor) -> Tensor:
        return self.network.classify(rows)


def _check_expressible(modulus: int, primes: Sequence[int], depth: int) -> None:
    for prime, power in factorint(modulus).items():
        if prime not in primes or power > depth:
            fix = f"raise depth to {power}" if prime in primes else f"add {prime} to primes"
            raise ModelError(
                f"No period of the embedding is a multiple of {prime**power}, so it cannot express "
                f"sums modulo {modulus}: {fix}."
            )
