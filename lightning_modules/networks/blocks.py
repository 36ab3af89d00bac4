"""A transformer's block, written plainly: every step is a module, and sees every position."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from .transformer import TransformerConfig


class Block(nn.Module):
    def __init__(self, config: "TransformerConfig") -> None:
        super().__init__()
        self.attention_norm, self.attention = build_norm(config), Attention(config)
        self.mlp_norm, self.mlp = build_norm(config), MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Attention(nn.Module):
    def __init__(self, config: "TransformerConfig") -> None:
        super().__init__()
        self.heads, self.rope = config.heads, config.positions == "rope"
        self.query = nn.Linear(config.width, config.width, bias=config.bias)
        self.key = nn.Linear(config.width, config.width, bias=config.bias)
        self.value = nn.Linear(config.width, config.width, bias=config.bias)
        self.pattern = nn.Softmax(-1)
        self.output = nn.Linear(config.width, config.width, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        q, k = self.split_heads(self.query(x), length), self.split_heads(self.key(x), length)
        v = self.value(x).unflatten(-1, (self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # [batch, heads, length, d]
        return self.output(self.mix(q, k, v).transpose(1, 2).flatten(2))

    def mix(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        length = q.shape[2]
        future = q.new_full((length, length), -torch.inf).triu(1)
        return self.pattern(q @ k.mT * q.shape[-1] ** -0.5 + future) @ v

    def split_heads(self, x: Tensor, length: int) -> Tensor:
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
    def __init__(self, config: "TransformerConfig") -> None:
        super().__init__()
        hidden = config.mlp_ratio * config.width
        gated = config.activation == "swiglu"
        self.gate = nn.Linear(config.width, hidden, bias=config.bias) if gated else None
        self.up = nn.Linear(config.width, hidden, bias=config.bias)
        self.activation = ACTIVATIONS[config.activation]()
        self.neurons = nn.Identity()  # a name under which to read the hidden units
        self.down = nn.Linear(hidden, config.width, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.neurons(self.hidden(x)))

    def hidden(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.activation(self.up(x))
        return self.activation(self.gate(x)) * self.up(x)


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


ACTIVATIONS = {"relu": nn.ReLU, "squared_relu": SquaredReLU, "gelu": nn.GELU, "swiglu": nn.SiLU}


def build_norm(config: "TransformerConfig") -> nn.Module:
    if config.norm == "none":
        return nn.Identity()
    return {"layer": nn.LayerNorm, "rms": nn.RMSNorm}[config.norm](config.width, eps=1e-5)
