"""One pre-norm, causal transformer for grokking, ordinal pairs and language modelling."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError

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

    The tuned path saves two things. With `read_out="last"`, the last block computes only that
    position. And the first block's projections depend only on (token, position), so a batch larger
    than the vocabulary looks them up in a table.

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
        self.norm = _norm(config)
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
        batch, length = tokens.shape
        positions = torch.arange(length, device=tokens.device)
        rows = None
        if self.tuned and batch > self.vocab_size:
            rows = tokens * length + positions
            tokens = torch.arange(self.vocab_size, device=tokens.device)[:, None].expand(-1, length)
        x = self.embedding(tokens)
        if self.position is not None:
            x = x + self.position(positions)
        for block in self.blocks:
            only_last = self.tuned and self.read_out == "last" and block is self.blocks[-1]
            x, rows = block(x, rows, only_last, self.tuned), None
        return self.head(self.norm(x[:, -1] if self.read_out == "last" else x))


class Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention_norm, self.attention = _norm(config), Attention(config)
        self.mlp_norm, self.mlp = _norm(config), MLP(config)

    def forward(self, x: Tensor, rows: Tensor | None, only_last: bool, tuned: bool) -> Tensor:
        """`x` is [batch, length, width], or a table [vocabulary, length, width] of `rows`."""
        outputs = slice(-1 if only_last else 0, None)
        attended = self.attention(self.attention_norm(x), rows, outputs, tuned)
        x = _select(x, rows, outputs) + attended
        return x + self.mlp(self.mlp_norm(x), tuned)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads, self.rope = config.heads, config.positions == "rope"
        self.query = nn.Linear(config.width, config.width, bias=config.bias)
        self.key = nn.Linear(config.width, config.width, bias=config.bias)
        self.value = nn.Linear(config.width, config.width, bias=config.bias)
        self.pattern = nn.Softmax(-1)
        self.output = nn.Linear(config.width, config.width, bias=config.bias)

    def forward(self, x: Tensor, rows: Tensor | None, outputs: slice, tuned: bool) -> Tensor:
        length, everything = x.shape[1], slice(None)
        q, k = self._heads(self.query(x[:, outputs]), length), self._heads(self.key(x), length)
        v = _select(self.value(x).unflatten(-1, (self.heads, -1)), rows, everything)
        if tuned and q.shape[1] == 1:  # broadcasting beats many tiny matrix products
            pattern = _last_scores(q[:, 0] * q.shape[-1] ** -0.5, k, rows).softmax(1)
            return self.output((pattern[..., None] * v).sum(1, keepdim=True).flatten(2))

        q, k = _select(q, rows, everything), _select(k, rows, everything)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # [batch, heads, length, d]
        if tuned:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = q.new_full((length, length), -torch.inf).triu(1)
            mixed = self.pattern(q @ k.mT * q.shape[-1] ** -0.5 + future) @ v
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor, length: int) -> Tensor:
        """Split the last positions of a sequence into heads, and turn them if there is RoPE."""
        x = x.unflatten(-1, (self.heads, -1))
        if not self.rope:
            return x
        half, dtype = x.shape[-1] // 2, torch.promote_types(x.dtype, torch.float32)
        positions = torch.arange(length - x.shape[1], length, device=x.device, dtype=dtype)
        frequencies = 10_000 ** -(torch.arange(half, device=x.device, dtype=dtype) / half)
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class MLP(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden = config.mlp_ratio * config.width
        gated = config.activation == "swiglu"
        self.gate = nn.Linear(config.width, hidden, bias=config.bias) if gated else None
        self.up = nn.Linear(config.width, hidden, bias=config.bias)
        self.activation = ACTIVATIONS[config.activation]()
        self.neurons = nn.Identity()  # a name under which to read the hidden units
        self.down = nn.Linear(hidden, config.width, bias=config.bias)

    def forward(self, x: Tensor, tuned: bool) -> Tensor:
        if self.gate is not None:
            hidden = self.activation(self.gate(x)) * self.up(x)
        elif tuned and isinstance(self.activation, nn.ReLU):
            # In place, and on a matrix: in place on a view would make autograd copy it.
            hidden = self.up(x.flatten(0, 1)).relu_().unflatten(0, x.shape[:2])
        else:
            hidden = self.activation(self.up(x))
        return self.down(self.neurons(hidden))


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


ACTIVATIONS = {"relu": nn.ReLU, "squared_relu": SquaredReLU, "gelu": nn.GELU, "swiglu": nn.SiLU}


def _norm(config: TransformerConfig) -> nn.Module:
    if config.norm == "none":
        return nn.Identity()
    return {"layer": nn.LayerNorm, "rms": nn.RMSNorm}[config.norm](config.width, eps=1e-5)


def _select(x: Tensor, rows: Tensor | None, positions: slice) -> Tensor:
    """Some positions of each sequence, read from a table if there are `rows`."""
    if rows is None:
        return x[:, positions]
    rows = rows[:, positions]
    # A row's gradient is a sum over the batch, which would stall in 16 bits.
    table = x.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32))
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape).to(x.dtype)


def _last_scores(q: Tensor, k: Tensor, rows: Tensor | None) -> Tensor:
    """Attention scores [batch, length, heads] of each sequence's last query, [*, heads, d]."""
    if rows is None:
        return (q[:, None] * k).sum(-1)
    (batch, length), vocab = rows.shape, len(q)
    asking = rows[:, -1] // length
    if vocab**2 > batch * q.shape[-1]:
        return _last_scores(q.index_select(0, asking), _select(k, rows, slice(None)), None)
    table = torch.einsum("ahd,bthd->abth", q, k)  # every query against every key
    return _select(table.flatten(0, 1), asking[:, None] * vocab * length + rows, slice(None))
