"""A causal language model of Hugging Face's: pretrained or from scratch, whole or with LoRA."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .errors import ModelError
from .language import NextTokenModel
from .networks import causal_lm


class HuggingFaceLanguageModel(NextTokenModel):
    """Any model of `AutoModelForCausalLM`, with float32 weights. It needs the `hf` extra.

    Args:
        vocab_size: Number of tokens. The command takes this and the next from the data.
        context: Tokens in a window.
        name: A model on the Hugging Face hub, or a folder that `save_pretrained` wrote.
        pretrained: Whether to take that model's weights, or only its config and its tokenizer.
        model_type: In place of `name`, an architecture to size by `options`: `llama`, `gpt2`...
        options: Keywords of the config class, such as `hidden_size` or `attention_dropout`.
        lora_rank: Freeze the model, and train LoRA adapters of this rank.
        lora_alpha: An adapter's output is scaled by `lora_alpha / lora_rank`; by default by 1.
        lora_targets: The names of the layers to adapt; by default every linear one but the head.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    def __init__(
        self,
        vocab_size: int,
        context: int,
        name: str | None = None,
        pretrained: bool = True,
        model_type: str | None = None,
        options: dict[str, Any] | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        if (name is None) == (model_type is None):
            raise ModelError("Give either --model.name or --model.model_type.")
        if lora_rank is not None and lora_rank < 1:
            raise ModelError(f"lora_rank must be positive or null, not {lora_rank}.")
        if lora_rank is None and (lora_alpha is not None or lora_targets is not None):
            raise ModelError("lora_alpha and lora_targets need a lora_rank.")
        for needed in ("transformers", "peft") if lora_rank else ():
            causal_lm.library(needed)  # before anything is downloaded
        self._vocab_size, self._context, self._is_named = vocab_size, context, name is not None
        self._has_adapters = lora_rank is not None
        if name is None:
            self.network = causal_lm.from_scratch(
                model_type or "", vocab_size, context, options or {}
            )
        else:
            self.network = causal_lm.named(name, pretrained, vocab_size, context, options or {})
        if lora_rank:
            self.network = causal_lm.with_lora(self.network, lora_rank, lora_alpha, lora_targets)
        self.network.train()  # `from_pretrained` leaves dropout off

    @classmethod
    def data_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A named model brings its tokenizer."""
        if (name := arguments.get("name")) is not None:
            causal_lm.config_of(name)  # so that a wrong name is not blamed on the tokenizer
        return {"tokenizer": name}

    @classmethod
    def reopening_arguments(cls, arguments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """Those that build the network from what `save_architecture` wrote."""
        kept = arguments.get("name") is not None and (folder / "config.json").exists()
        return {"name": str(folder), "pretrained": False} if kept else {}

    def save_architecture(self, folder: Path) -> None:
        if self._is_named:
            self.network.config.save_pretrained(folder)
            self.network.generation_config.to_json_file(folder / "generation_config.json")

    def forward(self, *inputs: Tensor, **keywords: Any) -> Any:
        output = super().forward(*inputs, **keywords | {"use_cache": False})
        return output if "labels" in keywords else output.logits

    def example_input(self) -> dict[str, Any]:
        tokens = torch.arange(4 * min(self._context, 8), device=self.device)
        return {"input_ids": tokens.view(4, -1) % self._vocab_size, "use_cache": False}

    def _generate(self, prompt: Tensor, count: int, temperature: float, top_k: int) -> Tensor:
        limit = causal_lm.max_positions(self.network.config)
        if limit and len(prompt) + count > limit:  # the key-value cache cannot slide
            return super()._generate(prompt, count, temperature, top_k)
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": 1.0}
        return self.network.generate(
            input_ids=prompt[None],
            attention_mask=torch.ones_like(prompt[None]),
            max_new_tokens=count,
            do_sample=temperature > 0,
            repetition_penalty=1.0,
            use_cache=True,
            pad_token_id=0,  # one sequence needs no padding
            **sampling if temperature else {},
        )[0]

    def export(self, folder: Path, data: Any) -> str:
        """For `from_pretrained`, with any adapters merged into the weights."""
        network = self.network
        if self._has_adapters:
            network = copy.deepcopy(network).merge_and_unload()
        with causal_lm.bars_only_on_a_terminal():
            network.save_pretrained(folder)
        return "transformers.AutoModelForCausalLM.from_pretrained({folder!r})"

    def _max_length(self) -> int:
        return causal_lm.max_positions(self.network.config) or self._context
