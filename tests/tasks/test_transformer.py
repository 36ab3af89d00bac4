import copy
from itertools import product

import pytest
import torch
from torch import nn

from gaugelab.lightning_modules.networks import Transformer, TransformerConfig

OPTIONS = list(
    product(
        ["none", "layer", "rms"], ["relu", "squared_relu", "gelu", "swiglu"], ["learned", "rope"]
    )
)


@pytest.mark.parametrize(("norm", "activation", "positions"), OPTIONS)
def test_the_tuned_path_is_the_plain_function(norm, activation, positions):
    """Batches below the vocabulary, above it, and large enough for the table of scores."""
    for depth, read_out, batch, length in product([1, 2], ["last", "all"], [3, 12, 40], [1, 3]):
        config = TransformerConfig(depth, 8, 2, 2, norm, activation, positions, bias=True)
        tuned = Transformer(11, 4, 5, config, read_out).double()
        for parameter in tuned.parameters():
            nn.init.normal_(parameter, std=0.4)
        plain, tokens = copy.deepcopy(tuned), torch.randint(11, (batch, length))
        plain.tuned = False
        results = []
        for model in (tuned, plain):
            logits = model(tokens)
            results.append(
                (logits, torch.autograd.grad(logits.logsumexp(-1).sum(), model.parameters()))
            )
        torch.testing.assert_close(*results, rtol=1e-9, atol=1e-11)


def test_a_block_is_torchs_pre_norm_encoder_layer():
    config = TransformerConfig(1, 8, 2, 2, "layer", "gelu", bias=True)
    model, tokens = Transformer(11, 4, 5, config, "all").double(), torch.randint(11, (3, 4))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    block, attention = model.blocks[0], model.blocks[0].attention
    peer = nn.TransformerEncoderLayer(
        8, 2, 16, 0, "gelu", batch_first=True, norm_first=True
    ).double()
    peer.norm1, peer.norm2 = block.attention_norm, block.mlp_norm
    peer.linear1, peer.linear2, peer.self_attn.out_proj = (
        block.mlp.up,
        block.mlp.down,
        attention.output,
    )
    projections = (attention.query, attention.key, attention.value)
    peer.self_attn.in_proj_weight.data = torch.cat([layer.weight for layer in projections])
    peer.self_attn.in_proj_bias.data = torch.cat([layer.bias for layer in projections])
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)
    stream = peer(model.embedding(tokens) + model.position.weight, future)
    torch.testing.assert_close(model(tokens), model.head(model.norm(stream)))


def test_rope_and_swiglu_are_llamas():
    import transformers

    config = TransformerConfig(2, 8, 2, 2, "rms", "swiglu", "rope")
    model, tokens = Transformer(11, 6, 11, config, "all"), torch.randint(11, (3, 6))
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=11, num_hidden_layers=2, rms_norm_eps=1e-5, **sizes)
    )
    ours = [p for p in model.parameters() if p.ndim == 2]
    for theirs, weight in zip([p for p in llama.parameters() if p.ndim == 2], ours, strict=True):
        theirs.data = weight.data
    torch.testing.assert_close(model(tokens), llama(tokens).logits)
