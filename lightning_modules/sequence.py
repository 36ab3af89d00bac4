"""A transformer that answers at its last token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .base import GaugedModule
from .networks import PrimeFourierEmbedding, Transformer, TransformerConfig


class SequenceClassifier(GaugedModule):
    """A transformer that reads a few tokens and answers at the last one.

    Args:
        vocab_size: Number of tokens. The command takes this and the next two from the data.
        context: Tokens in a sequence.
        num_classes: Number of answers.
        transformer: The network's shape.
        fourier_primes: Embed tokens by a linear map of these primes' Fourier features, in place
            of a learned table.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    network: Transformer

    def __init__(
        self,
        vocab_size: int,
        context: int,
        num_classes: int,
        transformer: TransformerConfig = TransformerConfig(),  # noqa: B008  (it is frozen)
        fourier_primes: Sequence[int] | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        embedding = None
        if fourier_primes is not None:
            features = PrimeFourierEmbedding(fourier_primes)
            projection = nn.Linear(features.rows * features.row_size, transformer.width, bias=False)
            embedding = nn.Sequential(features, nn.Flatten(-2), projection)
        self.network = Transformer(vocab_size, context, num_classes, transformer, "last", embedding)

    def example_input(self) -> Tensor:
        return self.network.example_tokens()

    def token_embeddings(self) -> Tensor:
        """One row a token, [vocabulary, width]."""
        return self.network.embedding(torch.arange(self.network.vocab_size, device=self.device))

    def logits_and_neurons(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the last MLP's hidden units at the position of the answer."""
        return self.network.logits_and_neurons(tokens)
