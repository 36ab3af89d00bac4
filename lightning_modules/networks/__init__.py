"""Plain PyTorch networks."""

from .fourier import EquivariantLinear, FourierEmbedding, PrimeFourierEmbedding
from .transformer import Transformer, TransformerConfig

__all__ = [
    "EquivariantLinear",
    "FourierEmbedding",
    "PrimeFourierEmbedding",
    "Transformer",
    "TransformerConfig",
]
