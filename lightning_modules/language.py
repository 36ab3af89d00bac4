"""Next-token prediction, and the transformer as a language model."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from .base import GaugedModule, Scores
from .networks import Transformer, TransformerConfig


class NextTokenModel(GaugedModule):
    """A network from tokens [batch, length] to logits at every position. Losses are nats a token.

    `val/train_loss` is the loss on training windows, evaluated like the held-out ones, and
    `val/gap` is `val/loss` less that.
    """

    headlines = (
        *GaugedModule.headlines,
        ("gap", "{val/gap:.3f} nats between held-out and training text"),
    )
    better: ClassVar = {"val/gap": "lower"}

    def score(self, batch: Any) -> Scores:
        scores = self._score_windows(*batch[:2])
        if len(batch) > 2:
            scores["train_loss"] = self._score_windows(*batch[2:])["loss"]
        return scores

    def derive(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"val/gap": means["loss"] - means["train_loss"]} if "train_loss" in means else {}

    def _score_windows(self, tokens: Tensor, targets: Tensor) -> Scores:
        return self.classify(self(tokens).flatten(0, 1), targets.flatten())


class LanguageModel(NextTokenModel):
    """gaugelab's own transformer, predicting each next token.

    Args:
        vocab_size: Number of tokens. The command takes this and the next from the data.
        context: Tokens in a window.
        transformer: The network's shape.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    network: Transformer

    def __init__(
        self,
        vocab_size: int,
        context: int,
        transformer: TransformerConfig = TransformerConfig(),  # noqa: B008  (it is frozen)
        **training: Any,
    ) -> None:
        super().__init__(**training)
        self.network = Transformer(vocab_size, context, vocab_size, transformer, "all")

    def example_input(self) -> Tensor:
        return self.network.example_tokens()
