import copy
from contextlib import ExitStack
from itertools import product

import pytest
import torch
from marks import quick_only
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gaugelab.lightning_modules.networks import Transformer, TransformerConfig

OPTIONS = list(
    product(
        ["none", "layer", "rms"], ["relu", "squared_relu", "gelu", "swiglu"], ["learned", "rope"]
    )
)


@pytest.mark.parametrize(("norm", "activation", "positions"), quick_only(OPTIONS[::3], OPTIONS))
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


def test_attention_in_bfloat16_is_the_same_function_to_round_off():
    model = Transformer(11, 16, 5, TransformerConfig(2, 16, 2, norm="rms"), "all")
    tokens = torch.randint(11, (4, 16))
    with torch.autocast("cpu", torch.bfloat16):
        found = model(tokens)
    assert 0 < (found - model(tokens)).norm() < 0.03 * found.norm()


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


def small(**options):
    config = TransformerConfig(**{"depth": 2, "width": 8, "heads": 2, "mlp_ratio": 2} | options)
    return Transformer(11, 3, 5, config).double()


TOKENS = torch.randint(11, (40, 3), generator=torch.Generator().manual_seed(0))
HOOKS = ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")


def tensors_seen(model, register):
    """Every tensor that a hook is given in one training pass."""
    seen = []

    def hook(_, *arguments):
        seen.extend(x.detach().clone() for x in tree_leaves(arguments) if torch.is_tensor(x))

    with register(hook):
        model(TOKENS).logsumexp(-1).sum().backward()
    return seen


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("kind", HOOKS)
def test_every_hook_sees_the_plain_computation(kind):
    """The network walks torch's private `_modules`, and reads `_forward_hooks`, `_backward_hooks`,
    `_forward_pre_hooks`, `_backward_pre_hooks` and the `_global` form of each.
    """
    tuned, plain = small(), small(tuned=False)
    plain.load_state_dict(tuned.state_dict())
    for name in (name for name, _ in tuned.named_modules() if name not in ("", "blocks")):
        found, expected = (
            tensors_seen(model, getattr(model.get_submodule(name), f"register_{kind}"))
            for model in (tuned, plain)
        )
        assert expected, name
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    everywhere = getattr(nn.modules.module, f"register_module_{kind}")
    found, expected = (tensors_seen(model, everywhere) for model in (tuned, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_ablation_hits_the_position_that_it_names():
    model = small(depth=1)
    before, neurons = model(TOKENS), model.blocks[0].mlp.neurons

    def without(position):
        return lambda _, __, output: output.index_fill(1, torch.tensor([position]), 0)

    with neurons.register_forward_hook(without(0)):
        torch.testing.assert_close(model(TOKENS), before)
    with neurons.register_forward_hook(without(2)):
        assert (model(TOKENS) - before).abs().max() > 0.01
        assert not model.logits_and_neurons(TOKENS)[1].any()
    assert torch.equal(model(TOKENS), before)


class Zero(nn.Module):
    def forward(self, x):
        return 0 * x


@pytest.mark.parametrize("how", ["hook", "pre-hook", "pattern", "forward", "attention"])
def test_attention_can_be_removed_in_any_way(how):
    model = small(depth=1)
    expected, block = copy.deepcopy(model), model.blocks[0]
    nn.init.zeros_(expected.blocks[0].attention.output.weight)
    if how == "hook":
        block.attention.pattern.register_forward_hook(lambda _, __, pattern: 0 * pattern)
    elif how == "pre-hook":
        block.attention.register_forward_pre_hook(lambda _, args: 0 * args[0])
    elif how == "pattern":
        block.attention.pattern = nn.Threshold(torch.inf, 0)
    elif how == "forward":
        block.attention.pattern.forward = torch.zeros_like
    else:
        block.attention = Zero()
    torch.testing.assert_close(model(TOKENS), expected(TOKENS))


def test_dropout_in_a_replaced_embedding_is_drawn_for_each_sample():
    model = small()
    model.embedding = nn.Sequential(model.embedding, nn.Dropout())
    assert len(model(TOKENS[:1].expand(40, -1)).unique(dim=0)) == 40


@pytest.mark.xfail(torch.__version__ < "2.12", reason="it cannot guard on a module's empty hooks")
@pytest.mark.parametrize("in_place", [True, False], ids=["model.compile", "torch.compile"])
def test_a_compiled_network_notices_hooks_that_come_and_go(in_place):
    model = small(depth=1)
    twin, options = copy.deepcopy(model), {"backend": "eager", "fullgraph": True}
    torch.compiler.reset()
    compiled = (model.compile(**options) or model) if in_place else torch.compile(model, **options)
    before = compiled(TOKENS)
    with ExitStack() as hooks:
        for name in ("blocks.0.attention.pattern", "blocks.0.mlp.activation"):
            for network in (model, twin):
                module = network.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(lambda _, __, x: 0.5 * x))
            assert (twin(TOKENS) - before).abs().max() > 0.01
            torch.testing.assert_close(compiled(TOKENS), twin(TOKENS))
    assert torch.equal(compiled(TOKENS), before)


def test_without_hooks_and_for_its_neurons_it_does_less_work():
    def rows_multiplied(run):
        rows = []

        class Count(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if func is nn.functional.linear:
                    rows.append(args[0].shape[:-1].numel())
                return func(*args, **kwargs or {})

        with Count():
            run(TOKENS)
        return sum(rows)

    model = small(depth=1)
    # The query of each token; keys and values of each (token, position); then four layers a sample.
    assert rows_multiplied(model) == rows_multiplied(model.logits_and_neurons) == 11 + 66 + 4 * 40
    found = model.logits_and_neurons(TOKENS)
    model.tuned = False
    assert rows_multiplied(model) == 6 * 120 + 40
    torch.testing.assert_close(found, model.logits_and_neurons(TOKENS))
