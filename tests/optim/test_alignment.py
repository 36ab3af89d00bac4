"""A scrambled copy is aligned back. The scrambles are written by hand, for each architecture."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
import transformers as hf
from architectures import ARCHITECTURES, FEATURES, conv_net, llama_like, mlp, vit
from marks import quick_only
from torch import nn
from twins import TOKENS, train, transformer

from gaugelab.optim import GaugeError, align, balanced_weights, find_gauges
from gaugelab.optim.gauges import inputs as layer_inputs
from gaugelab.optim.gauges import outputs as layer_outputs
from gaugelab.optim.gauges import rotation
from gaugelab.optim.isolation import Precision, call


def generic(model):
    """With gains, biases and statistics that differ from unit to unit, as after training."""
    model = model.double().eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "running_var" not in name:
            tensor += 0.1 * torch.randn_like(tensor)
        elif tensor.is_floating_point():
            tensor += torch.rand_like(tensor)
    return model


def outputs(model, inputs):
    with Precision(torch.float64, torch.float32), torch.no_grad():
        output = call(model, {}, inputs)
    return getattr(output, "logits", output).log_softmax(-1)


def distance(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return max(float((x - y).abs().max()) for x, y in pairs)


def mix(matrix, rows=(), columns=()):
    """Multiply the outputs of some layers by `matrix`, and undo that at the inputs of others."""
    for layer in rows:
        for tensor in layer.state_dict().values():
            if tensor.ndim:
                tensor.copy_(torch.tensordot(matrix, tensor, 1))
    for weight in (layer.weight.data for layer in columns):
        weight.copy_(torch.tensordot(weight.movedim(1, -1), matrix.inverse(), 1).movedim(-1, 1))


def shuffle(count, size=1):
    order = torch.randperm(count).roll(1) if count > 2 else torch.arange(count).flip(0)
    return torch.kron(torch.eye(count)[order], torch.eye(size)).double()


def stretch(count, size):
    return torch.block_diag(*torch.linalg.matrix_exp(0.3 * torch.randn(count, size, size))).double()


def scramble_transformer(model):
    stream, heads = shuffle(16), 2
    for block in model.blocks:
        attention, layers = block.attention, block.mlp
        gates = [layers.gate] if layers.gate else []
        mix(shuffle(32), [layers.up, *gates], [layers.down])
        mix(
            shuffle(heads, 8), [attention.query, attention.key, attention.value], [attention.output]
        )
        mix(stretch(heads, 8), [attention.value], [attention.output])
        readers = [attention.query, attention.key, attention.value, layers.up, *gates]
        mix(stream, [block.attention_norm, block.mlp_norm, attention.output, layers.down], readers)
    mix(stream, [model.norm], [model.embedding, model.head, *filter(None, [model.position])])


def scramble_vit(model):
    stream = shuffle(32)
    for block in model.blocks:
        mix(shuffle(128), [block.mlp.fc1], [block.mlp.fc2])
        heads = shuffle(4, 8)
        mix(torch.block_diag(heads, heads, heads), [block.attn.qkv])
        mix(heads, columns=[block.attn.proj])
        writers = [block.norm1, block.norm2, block.attn.proj, block.mlp.fc2]
        mix(stream, writers, [block.attn.qkv, block.mlp.fc1])
    mix(stream, [model.patch_embed.proj, model.norm], [model.head])
    for tokens in (model.cls_token, model.pos_embed):
        tokens.data = tokens.data @ stream.T


def scramble_resnet(model):
    writers, readers = [model.conv1, model.bn1], []

    def close():
        mix(shuffle(len(writers[0].weight)), writers, readers)

    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        mix(shuffle(len(block.conv1.weight)), [block.conv1, block.bn1], [block.conv2])
        readers.append(block.conv1)
        if block.downsample:
            readers.append(block.downsample[0])
            close()
            writers, readers = [*block.downsample], []
        writers += [block.conv2, block.bn2]
    readers.append(model.fc)
    close()


def scramble_llama(model):
    stream = shuffle(32)
    for layer in model.model.layers:
        attention, units = layer.self_attn, layer.mlp
        mix(shuffle(48), [units.gate_proj, units.up_proj], [units.down_proj])
        mix(torch.randn(48).sign().diag().double(), [units.up_proj], [units.down_proj])
        mix(shuffle(2, 8), [attention.k_proj, attention.v_proj])
        within = torch.block_diag(shuffle(2, 8), torch.eye(16))  # two queries that share a key
        mix(within @ shuffle(2, 16), [attention.q_proj], [attention.o_proj])
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        readers = [attention.q_proj, attention.k_proj, attention.v_proj]
        readers += [units.gate_proj, units.up_proj]
        mix(stream, [*norms, attention.o_proj, units.down_proj], readers)
    mix(stream, [model.model.norm], [model.model.embed_tokens, model.lm_head])


def ours(**options):
    return transformer(**options), TOKENS[:4]


def resnet():
    return conv_net("resnet18", layers=(2, 1, 1, 1), channels=(64, 8, 12, 16))


SCRAMBLES = {
    "ours: LayerNorm, biases": (ours, scramble_transformer),
    "ours: no norm": (partial(ours, norm="none", bias=False), scramble_transformer),
    "ours: RMSNorm, RoPE, SwiGLU": (
        partial(ours, norm="rms", positions="rope", activation="swiglu"),
        scramble_transformer,
    ),
    "timm ViT": (vit, scramble_vit),
    "timm ResNet": (resnet, scramble_resnet),
    "Llama": (partial(llama_like, hf.LlamaConfig), scramble_llama),
}


def assert_aligned_back(reference, twin, inputs):
    for gauge in find_gauges(twin, inputs, logits=True):
        gauge.randomize_()
    torch.testing.assert_close(outputs(twin, inputs), outputs(reference, inputs))
    before = copy.deepcopy(twin)
    assert distance(twin, reference) > 0.1
    assert distance(align(twin, reference, inputs, logits=True), reference) < 1e-7
    assert distance(twin, before) == 0


@pytest.mark.parametrize(
    "name", quick_only(["ours: LayerNorm, biases", "timm ResNet", "Llama"], SCRAMBLES)
)
def test_a_shuffled_copy_moved_along_every_gauge_is_aligned_back(name):
    build, scramble = SCRAMBLES[name]
    model, inputs = build()
    twin = copy.deepcopy(reference := generic(model))
    scramble(twin)
    assert_aligned_back(reference, twin, inputs)


@pytest.mark.parametrize("norm", ["none", "rms", "layer"])
def test_a_turned_residual_stream_is_turned_back(norm):
    twin = copy.deepcopy(reference := generic(transformer(norm=norm)))
    skew = torch.randn(16, 16).double()
    if norm == "layer":  # the rotation must fix the vector of ones
        skew = skew - skew.mean(0) - skew.mean(1, keepdim=True) + skew.mean()
    turn = torch.linalg.matrix_exp(skew - skew.T)

    def turn_norm(layer, readers):
        gains = getattr(layer, "weight", torch.ones(16)).data.double().diag()
        through = gains @ turn @ gains.inverse()
        mix(through, columns=readers)
        if norm == "layer":
            layer.bias.data = through @ layer.bias.data

    for block in twin.blocks:
        attention = block.attention
        turn_norm(block.attention_norm, [attention.query, attention.key, attention.value])
        turn_norm(block.mlp_norm, [block.mlp.up])
        mix(turn, [attention.output, block.mlp.down])
    turn_norm(twin.norm, [twin.head])
    mix(turn, columns=[twin.embedding, twin.position])
    assert_aligned_back(reference, twin, TOKENS[:4])


QUICK = ("Phi-3: fused QKV and gate", "GPT-2: transposed weights", "torch mixed chain")


@pytest.mark.parametrize("name", quick_only(QUICK, ARCHITECTURES))
def test_two_models_come_nearer_and_keep_their_functions(name):
    (model, inputs), (reference, _) = ARCHITECTURES[name][0](), ARCHITECTURES[name][0]()
    model, reference = generic(model), generic(reference)
    aligned = align(model, reference, inputs, logits=True)
    torch.testing.assert_close(outputs(aligned, inputs), outputs(model, inputs))
    vector = nn.utils.parameters_to_vector
    before, after = (
        vector(m.parameters()).dist(vector(reference.parameters())) for m in (model, aligned)
    )
    assert after < 0.97 * before
    assert [p.requires_grad for p in aligned.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]


def test_experts_without_float64_kernels():
    (model, inputs), (reference, _) = (
        llama_like(hf.MixtralConfig, num_local_experts=2) for _ in range(2)
    )
    aligned = align(model, reference, inputs, logits=True)
    torch.testing.assert_close(outputs(aligned, inputs), outputs(model, inputs), rtol=0, atol=1e-5)
    tables = [m.model.embed_tokens.weight for m in (reference, model, aligned)]
    assert tables[0].dist(tables[2]) < 0.9 * tables[0].dist(tables[1])


def test_float32_weights_come_back_to_their_own_round_off():
    twin = copy.deepcopy(reference := generic(transformer()))
    scramble_transformer(twin)
    aligned = align(twin.float(), reference.float(), TOKENS[:4], logits=True)
    assert distance(aligned, reference) < 1e-5
    assert aligned.head.weight.dtype == torch.float32


def test_the_signs_of_odd_units_are_matched():
    twin = copy.deepcopy(reference := generic(mlp(nn.Tanh)[0]))
    mix(shuffle(16) * torch.randn(16).sign(), [twin[0]], [twin[2]])
    assert_aligned_back(reference, twin, FEATURES)


def test_a_reference_with_zero_layers_does_not_blow_the_copy_up():
    model, reference = transformer(torch.float32), transformer(torch.float32)
    train(model, torch.optim.AdamW(model.parameters(), 1e-2), 20)
    for block in reference.blocks:
        nn.init.zeros_(block.mlp.down.weight), nn.init.zeros_(block.attention.output.weight)
    aligned = align(model, reference, TOKENS[:4], logits=True)
    assert max(p.abs().max() for p in aligned.parameters()) < 10
    torch.testing.assert_close(outputs(aligned, TOKENS), outputs(model, TOKENS), rtol=0, atol=1e-4)


def test_another_architecture_or_a_diverged_model_is_refused():
    with pytest.raises(
        GaugeError, match=r"embedding.weight is \(11, 16\) in the model and \(11, 8"
    ):
        align(transformer(), transformer(width=8), TOKENS)
    with pytest.raises(GaugeError, match=r"blocks.2.* is missing in the model"):
        align(transformer(), transformer(depth=3), TOKENS)
    nn.init.constant_((diverged := transformer()).head.weight, torch.nan)
    with pytest.raises(GaugeError, match=r"head\.weight is not finite"):
        align(transformer(), diverged, TOKENS)


def test_the_balanced_point_of_a_linear_chain_is_known():
    """Each of its layers has the L-th roots of the product's singular values."""
    widths = (4, 7, 3, 6, 5)
    layers = [nn.Linear(a, b, bias=False) for a, b in pairwise(widths)]
    model, x = nn.Sequential(*layers).double(), torch.randn(4, 4).double()
    expected = torch.linalg.svdvals(model(torch.eye(4).double()).detach())[:3] ** 0.25

    def balanced():
        return balanced_weights(model, x, find_gauges(model, x))

    first = balanced()
    for value in first.values():
        torch.testing.assert_close(torch.linalg.svdvals(value)[:3], expected)
    for before, after in pairwise(layers):
        mix(stretch(1, before.out_features), [before], [after])
    torch.testing.assert_close(list(balanced().values()), list(first.values()), rtol=0, atol=1e-3)


def test_heads_with_a_norm_inside_are_turned_but_not_stretched():
    class NormedValues(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.output = nn.Linear(16, 8), nn.Linear(8, 4)

        def forward(self, x):
            values = self.value(x)
            return self.output(values / (1 + values.norm(dim=-1, keepdim=True)))

    model, x = NormedValues().double(), FEATURES.double()
    gauges = [rotation(layer_outputs(model.value), layer_inputs(model.output), head_dim=8)]
    balanced = balanced_weights(model, x, gauges)
    torch.testing.assert_close(call(model, balanced, x), model(x))
