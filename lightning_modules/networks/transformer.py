"""One pre-norm, causal transformer for grokking, ordinal pairs and language modelling."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast

import torch
from torch import Tensor, nn

from ..errors import ModelError
from .blocks import Block, build_norm
from .tuned import is_unobserved, run_block

MAX_PARAMETERS = 10**10  # every rank holds them all, with gradients and two moments


@dataclass(frozen=True)
class TransformerConfig:
    """The shape of a transformer.

    Attributes:
        depth: Number of blocks.
        width: Size of the residual stream.
        heads: Attention heads; they share the width equally.
        mlp_ratio: Hidden units of the MLP, as a multiple of the width.
        norm: The norm before each sublayer and before the head.
        activation: The MLP's nonlinearity.
        positions: Learned embeddings, or RoPE on queries and keys.
        bias: Whether linear layers have biases.
        init_std: Standard deviation of every initial matrix; by default 0.8 / sqrt(width).
        tuned: Skip work that cannot affect the output. The function is the same either way.
    """

    depth: int = 1
    width: int = 128
    heads: int = 4
    mlp_ratio: int = 4
    norm: Literal["none", "layer", "rms"] = "none"
    activation: Literal["relu", "squared_relu", "gelu", "swiglu"] = "relu"
    positions: Literal["learned", "rope"] = "learned"
    bias: bool = False
    init_std: float | None = None
    tuned: bool = True

    def __post_init__(self) -> None:
        for name in ("depth", "width", "heads", "mlp_ratio", "init_std"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ModelError(f"{name} must be positive, not {value}.")
        if (size := self.depth * (4 + 2 * self.mlp_ratio) * self.width**2) > MAX_PARAMETERS:
            raise ModelError(f"That depth and width make {size:,} parameters; the limit is 1e10.")
        if self.width % self.heads:
            raise ModelError(f"width {self.width} does not divide into {self.heads} heads.")
        if self.positions == "rope" and self.width // self.heads % 2:
            raise ModelError(f"RoPE needs an even head size, not {self.width // self.heads}.")


class Transformer(nn.Module):
    """Maps tokens [batch, length] to logits [batch, classes], or [batch, length, classes].

    It takes a faster path to the same function (`tuned.py`) while none of its modules has a hook
    or has been replaced. So a hook always sees the plain computation, at every position.

    Args:
        vocab_size: Number of input tokens.
        context: Longest sequence.
        num_classes: Number of outputs.
        config: Everything else.
        read_out: Which positions get logits.
        embedding: A module to use in place of the learned token table.
    """

    def __init__(
        self,
        vocab_size: int,
        context: int,
        num_classes: int,
        config: TransformerConfig = TransformerConfig(),
        read_out: Literal["last", "all"] = "last",
        embedding: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size, self.context = vocab_size, context
        self.read_out, self.tuned = read_out, config.tuned
        self.embedding = embedding or nn.Embedding(vocab_size, config.width)
        self.position = (
            nn.Embedding(context, config.width) if config.positions == "learned" else None
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = build_norm(config)
        self.head = nn.Linear(config.width, num_classes, bias=config.bias)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=config.init_std or 0.8 / config.width**0.5)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def example_tokens(self) -> Tensor:
        """A few short sequences, from which to find the gauges."""
        tokens = torch.arange(4 * min(self.context, 8), device=self.head.weight.device)
        return tokens.view(4, -1) % self.vocab_size

    def forward(self, tokens: Tensor) -> Tensor:
        if self._is_tuned():
            return self._tuned_forward(tokens)[0]
        x = self._embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self._logits(x)

    def logits_and_neurons(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the last MLP's hidden units at the last position, [batch, hidden]."""
        if self._is_tuned() and not (self._forward_hooks or self._forward_pre_hooks):
            logits, neurons = self._tuned_forward(tokens)
            return logits, neurons[:, -1]
        seen: list[Tensor] = []
        layer = self.blocks[-1].get_submodule("mlp.neurons")
        with layer.register_forward_hook(lambda _, __, output: seen.append(output[:, -1])):
            return self(tokens), seen[0]

    def _is_tuned(self) -> bool:
        return self.tuned and len(self.blocks) > 0 and is_unobserved(self)

    def _tuned_forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        (batch, length), rows = tokens.shape, None
        if batch > self.vocab_size:
            rows = tokens * length + torch.arange(length, device=tokens.device)
            tokens = torch.arange(self.vocab_size, device=tokens.device)[:, None].expand(-1, length)
        x = self._embed(tokens)
        *earlier, last = cast(Iterable[Block], self.blocks)
        for block in earlier:
            x, rows = run_block(block, x, rows, only_last=False)[0], None
        x, neurons = run_block(last, x, rows, only_last=self.read_out == "last")
        return self._logits(x), neurons

    def _embed(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        if self.position is None:
            return x
        return x + self.position(torch.arange(tokens.shape[1], device=tokens.device))

    def _logits(self, x: Tensor) -> Tensor:
        return self.head(self.norm(x[:, -1] if self.read_out == "last" else x))
