"""Build Hugging Face's causal language models, and say in a line why one cannot be built."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ..errors import ModelError, first_line


def named(
    name: str, pretrained: bool, vocab_size: int, context: int, options: Mapping[str, Any]
) -> Any:
    transformers, config = library("transformers"), config_of(name)
    _refuse_unknown(config, options)
    config.update(options)
    if vocab_size > (known := config.get_text_config().vocab_size):
        raise ModelError(f"The data has {vocab_size:,} tokens, and {name} only {known:,}.")
    if (limit := max_positions(config)) and context > limit:
        raise ModelError(f"{name} reads at most {limit:,} tokens, and the context is {context:,}.")
    models, source = transformers.AutoModelForCausalLM, _source(name)
    try:
        if not pretrained:
            network = models.from_config(config, dtype=torch.float32)
            if Path(source, "generation_config.json").exists():
                network.generation_config = transformers.GenerationConfig.from_pretrained(source)
            return network
        with bars_only_on_a_terminal():
            # On a GPU, the hub's kernels are downloaded code, which no measurement has checked.
            network, report = models.from_pretrained(
                source,
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                use_kernels=False,
            )
    except Exception as error:  # the hub's client and each architecture have their own classes
        raise ModelError(f"Cannot load {name!r}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise ModelError(f"The weights of {name!r} lack {missing[0]}.")
    return network


def from_scratch(model_type: str, vocab_size: int, context: int, options: Mapping[str, Any]) -> Any:
    transformers = library("transformers")
    kind = model_type in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[model_type]
    if not kind or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"transformers has no causal language model of type {model_type!r}.")
    _refuse_unknown(kind(), options)
    fixed: dict[str, Any] = {"vocab_size": vocab_size, "max_position_embeddings": context}
    # The architecture's usual ids for these would be ordinary tokens of this vocabulary.
    fixed |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    try:
        return transformers.AutoModelForCausalLM.from_config(kind(**fixed | {**options}))
    except Exception as error:  # the checks of each architecture raise classes of their own
        raise ModelError(f"{model_type} does not take these options: {error}") from error


def with_lora(network: Any, rank: int, alpha: float | None, targets: list[str] | None) -> Any:
    peft, transposed = library("peft"), library("transformers").Conv1D
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank if alpha is None else alpha,
        target_modules=targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, transposed) for module in network.modules()),
    )
    names = [f".{name}" for name, _ in network.named_modules()]
    for target in targets or ():  # peft objects only if none of them is found
        if not any(name.endswith(f".{target}") for name in names):
            raise ModelError(f"lora_targets: the model has no layer {target!r}.")
    try:
        return peft.get_peft_model(network, config)
    except ValueError as error:
        raise ModelError(f"LoRA cannot be added: {first_line(error)}") from error


def config_of(name: str) -> Any:
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(_source(name), trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"Cannot load {name!r}: {first_line(error)}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"{name} is a {config.model_type}, which is no causal language model.")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        getattr(config, "is_decoder", False)
    ):
        raise ModelError(f"{name} is an encoder: it would see the tokens that it has to predict.")
    return config


def _source(name: str) -> str:
    return os.path.expanduser(name)  # noqa: PTH111  (a Path would rewrite a name on Windows)


def max_positions(config: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def _refuse_unknown(config: Any, options: Mapping[str, Any]) -> None:
    """A config would keep a misspelt option without a word."""
    if unknown := [n for n in options if not (hasattr(config, n) or hasattr(config, f"_{n}"))]:
        raise ModelError(f"The config of {config.model_type} has no option {unknown[0]!r}.")


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ModelError(
            f"This model needs {name}: install gaugelab with its `hf` extra."
        ) from None


@contextmanager
def bars_only_on_a_terminal() -> Iterator[None]:
    """transformers would also draw its progress bars into a log file."""
    logging = library("transformers.utils.logging")
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
