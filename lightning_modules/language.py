"""Next-token prediction, and the transformer as a language model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .base import GaugedModule, Scores
from .errors import ModelError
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
    shifts_labels = True  # pyright: ignore[reportIncompatibleVariableOverride, reportAssignmentType]
    better: ClassVar = {"val/gap": "lower"}

    def score(self, batch: Any) -> Scores:
        if isinstance(batch, Mapping):
            return super().score(batch)
        scores = self._score_windows(*batch[:2])
        if len(batch) > 2:
            scores["train_loss"] = self._score_windows(*batch[2:])["loss"]
        return scores

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"val/gap": means["loss"] - means["train_loss"]} if "train_loss" in means else {}

    @torch.no_grad()
    def generate(
        self, prompt: Sequence[int], count: int, temperature: float = 1.0, top_k: int | None = None
    ) -> list[int]:
        """The prompt, and up to `count` sampled tokens after it. Call it in eval mode.

        Args:
            prompt: Token ids.
            count: It stops sooner only at the model's own end-of-text token.
            temperature: Divides the logits. At 0, the likeliest token is taken.
            top_k: Sample among only so many of the likeliest.
        """
        if not prompt:
            raise ModelError("The prompt must have at least one token.")
        if not (count > 0 and 0 <= temperature < math.inf and (top_k is None or top_k > 0)):
            raise ModelError("The count and top_k must be positive, and temperature at least 0.")
        tokens = torch.tensor(prompt, device=self.device)
        return self._generate(tokens, count, temperature, top_k or 0).tolist()

    def _generate(self, prompt: Tensor, count: int, temperature: float, top_k: int) -> Tensor:
        tokens = prompt
        for _ in range(count):
            logits = self(tokens[None, -self._max_length() :])[0, -1].double()
            logits, choices = logits.topk(min(top_k or len(logits), len(logits)))
            drawn = (logits / temperature).softmax(0).multinomial(1) if temperature else [0]
            tokens = torch.cat([tokens, choices[drawn]])
        return tokens

    def _max_length(self) -> int:
        """The longest input that the network reads."""
        return self.network.context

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
