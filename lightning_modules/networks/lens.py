"""gaugelab's transformer as TransformerLens's `HookedTransformer`."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..errors import ModelError
from .blocks import Block, SquaredReLU
from .transformer import Transformer
from .tuned import is_unobserved

_ACTIVATIONS = {nn.ReLU: "relu", SquaredReLU: "relu2", nn.GELU: "gelu", nn.SiLU: "silu"}
_NORMS = {nn.Identity: None, nn.LayerNorm: "LN", nn.RMSNorm: "RMS"}


@torch.no_grad()
def to_transformer_lens(network: nn.Module) -> Any:
    """The same function, with logits at every position. No weight is folded or centred."""
    if type(network) is not Transformer:
        raise ModelError(
            f"Only gaugelab's own transformer converts, and this is a {type(network).__name__}. "
            "TransformerLens reads a Hugging Face model itself, after `gaugelab export`."
        )
    if not is_unobserved(network):
        raise ModelError("This network has hooks or replaced modules, which a copy would lack.")
    blocks = list(cast(Iterable[Block], network.blocks))
    attention, mlp = blocks[0].attention, blocks[0].mlp
    if mlp.gate is not None and mlp.gate.bias is not None:
        raise ModelError("TransformerLens's gated MLP has no bias on its gate: swiglu with bias.")
    try:
        from transformer_lens import HookedTransformer, HookedTransformerConfig  # pyright: ignore
    except ImportError:
        raise ModelError(
            "This needs TransformerLens 3: install gaugelab with its `lens` extra."
        ) from None

    head = network.head.weight
    head_size = head.shape[1] // attention.heads
    config = HookedTransformerConfig(
        n_layers=len(blocks),
        d_model=head.shape[1],
        n_ctx=network.context,
        d_head=head_size,
        n_heads=attention.heads,
        d_mlp=mlp.up.out_features,
        d_vocab=network.vocab_size,
        d_vocab_out=len(head),
        act_fn=_ACTIVATIONS[type(mlp.activation)],
        gated_mlp=mlp.gate is not None,
        normalization_type=_NORMS[type(network.norm)],
        eps=1e-5,
        positional_embedding_type="rotary" if attention.rope else "standard",
        rotary_dim=head_size if attention.rope else None,
        default_prepend_bos=False,
        init_weights=False,
        dtype=head.dtype,
        device=str(head.device),
    )
    weights = {
        "embed.W_E": network.embedding(torch.arange(network.vocab_size, device=head.device)),
        **({"pos_embed.W_pos": network.position.weight} if network.position else {}),
        **_norm("ln_final", network.norm),
        **_linear("unembed", "U", network.head),
    }
    for index, block in enumerate(blocks):
        weights |= {f"blocks.{index}.{name}": value for name, value in _block(block).items()}
    copy = HookedTransformer(config)
    for name, parameter in copy.named_parameters():
        parameter.copy_(weights[name])
    return copy.eval()


def _block(block: Block) -> dict[str, Tensor]:
    attention, mlp, heads = block.attention, block.mlp, block.attention.heads
    weights = _norm("ln1", block.attention_norm) | _norm("ln2", block.mlp_norm)
    for letter, layer in zip("QKV", (attention.query, attention.key, attention.value), strict=True):
        weights[f"attn.W_{letter}"] = layer.weight.unflatten(0, (heads, -1)).mT  # [heads, width, d]
        weights[f"attn.b_{letter}"] = _bias(layer).unflatten(0, (heads, -1))
    weights["attn.W_O"] = attention.output.weight.T.unflatten(0, (heads, -1))  # [heads, d, width]
    weights["attn.b_O"] = _bias(attention.output)
    weights |= _linear("mlp", "in", mlp.up) | _linear("mlp", "out", mlp.down)
    return weights | (_linear("mlp", "gate", mlp.gate) if mlp.gate else {})


def _linear(owner: str, suffix: str, layer: nn.Linear) -> dict[str, Tensor]:
    return {f"{owner}.W_{suffix}": layer.weight.T, f"{owner}.b_{suffix}": _bias(layer)}


def _norm(owner: str, norm: nn.Module) -> dict[str, Tensor]:
    return {f"{owner}.{name[0]}": value for name, value in norm.named_parameters()}  # w and b


def _bias(layer: nn.Linear) -> Tensor:
    return layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
