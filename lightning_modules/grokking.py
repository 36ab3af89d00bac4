"""A transformer that learns a table."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .base import GaugedModule
from .networks import Transformer, TransformerConfig

GROKKED = 0.99


class SequenceClassifier(GaugedModule):
    """A transformer that reads a few tokens and answers at the last one.

    Args:
        vocab_size: Number of tokens. The command takes this and the next two from the data.
        context: Tokens in a sequence.
        num_classes: Number of answers.
        transformer: The network's shape.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    network: Transformer

    def __init__(
        self,
        vocab_size: int,
        context: int,
        num_classes: int,
        transformer: TransformerConfig = TransformerConfig(),
        **training: Any,
    ) -> None:
        super().__init__(**training)
        self.context = context
        self.network = Transformer(vocab_size, context, num_classes, transformer)  # pyright: ignore[reportIncompatibleVariableOverride]

    def example_input(self) -> Tensor:
        tokens = torch.arange(4 * self.context, device=self.device) % self.network.vocab_size
        return tokens.view(4, self.context)

    def token_embeddings(self) -> Tensor:
        """One row a token, [vocabulary, width]."""
        return self.network.embedding(torch.arange(self.network.vocab_size, device=self.device))

    def logits_and_neurons(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the last MLP's hidden units at the position of the answer."""
        seen: list[Tensor] = []
        neurons = self.network.blocks[-1].get_submodule("mlp.neurons")
        with neurons.register_forward_hook(lambda _, __, output: seen.append(output[:, -1])):
            return self.network(tokens), seen[0]


class Grokking(SequenceClassifier):
    """Also logs `grok/step`: the first validation at 99% accuracy."""

    _grok_step: int | None = None

    def derive(self, stage: str, means: Mapping[str, float]) -> dict[str, float]:
        if self.trainer.state.fn == "fit" and not self._grok_step and means["accuracy"] >= GROKKED:
            self._grok_step = self.global_step
            return {"grok/step": float(self.global_step)}
        return {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["grok_step"] = self._grok_step

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._grok_step = checkpoint["grok_step"]
