"""A causal language model of Hugging Face's, trained from scratch."""

from typing import Any

import torch
from torch import Tensor

from .errors import ModelError
from .language import NextTokenModel


class HuggingFaceLanguageModel(NextTokenModel):
    """Any architecture of `AutoModelForCausalLM`, built from its config. It needs the `hf` extra.

    Args:
        vocab_size: Number of tokens. The command takes this and the next from the data.
        context: Tokens in a window.
        model_type: The architecture, as in a `config.json`: `llama`, `gpt2`, `qwen3` and so on.
        options: Keywords of its config class, such as `hidden_size`.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    def __init__(
        self,
        vocab_size: int,
        context: int,
        model_type: str = "llama",
        options: dict[str, Any] | None = None,
        **training: Any,
    ) -> None:
        try:
            from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
            from transformers.models.auto.configuration_auto import CONFIG_MAPPING
        except ImportError:
            raise ModelError(
                "This model needs transformers: install gaugelab with its `hf` extra."
            ) from None

        super().__init__(**training)
        kind = model_type in CONFIG_MAPPING and CONFIG_MAPPING[model_type]
        if not kind or kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ModelError(f"transformers has no causal language model of type {model_type!r}.")
        defaults, options = kind(), options or {}
        # A config would keep a misspelt option without a word.
        if unknown := [
            n for n in options if not (hasattr(defaults, n) or hasattr(defaults, f"_{n}"))
        ]:
            raise ModelError(f"The config of {model_type} has no option {unknown[0]!r}.")
        fixed: dict[str, Any] = {
            "vocab_size": vocab_size,
            "max_position_embeddings": context,
            "use_cache": False,
        }
        try:
            self.network = AutoModelForCausalLM.from_config(kind(**fixed | options))
        except Exception as error:  # the checks of each architecture raise classes of their own
            raise ModelError(f"{model_type} does not take these options: {error}") from error
        self._vocab_size, self._context = vocab_size, context

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(*inputs).logits

    def example_input(self) -> Tensor:
        tokens = torch.arange(4 * min(self._context, 8), device=self.device)
        return tokens.view(4, -1) % self._vocab_size
