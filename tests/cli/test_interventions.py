"""Ablating, patching and reading attention on a loaded run, and its TransformerLens copy."""

import copy
import sys
from itertools import product

import numpy as np
import pytest
import torch
from runs import fit
from tiny_models import tiny_language_model

from gaugelab.callbacks import MeasurementError, figures
from gaugelab.callbacks.measures.activations import activations
from gaugelab.cli import load_run
from gaugelab.lightning_modules import ModelError, SequenceClassifier
from gaugelab.lightning_modules.networks import Transformer, TransformerConfig
from gaugelab.lightning_modules.networks.lens import to_transformer_lens

OFF = ["--fisher=null", "--drift=null"]


@pytest.fixture
def clock():
    fit("clock", *OFF, "--spectrum=null", "--model.transformer.depth=2", steps=1)
    run = load_run("run")
    return run, run.data.split("val")[0]


def test_interventions_equal_transformer_lenss_hooks(clock):
    run, tokens = clock
    lens, other = run.to_transformer_lens(), tokens.roll(1, 0)
    _, cache = lens.run_with_cache(other)
    z, neurons = "blocks.0.attn.hook_z", "blocks.1.mlp.hook_post"
    attention, own = "blocks.0.attention", "blocks.1.mlp.neurons"
    plain = run.model(tokens)
    for intervene, hook, index, values in [
        (lambda: run.ablate(attention, heads=[0, 2]), z, np.s_[:, :, [0, 2]], 0 * cache[z]),
        (
            lambda: run.ablate(f"{attention}.pattern", index=np.s_[:, 1]),
            z,
            np.s_[:, :, 1],
            0 * cache[z],
        ),
        (lambda: run.patch(attention, other, heads=3, positions=-1), z, np.s_[:, -1, 3], cache[z]),
        (lambda: run.patch(own, other[:1]), neurons, np.s_[:], cache[neurons][:1]),
        (
            lambda: run.ablate(own, units=range(30), mean_over=other),
            neurons,
            np.s_[..., :30],
            cache[neurons].mean(0, keepdim=True),
        ),
    ]:

        def replace(x, hook, index=index, values=values):
            x[index] = values[index]

        with intervene():
            found = run.model(tokens)
        expected = lens.run_with_hooks(tokens, fwd_hooks=[(hook, replace)])[:, -1]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
        assert (found - plain).abs().max() > 1e-2
        assert torch.equal(run.model(tokens), plain)
    patterns = run.attention(other)
    assert list(patterns) == [attention, "blocks.1.attention"]
    torch.testing.assert_close(patterns["blocks.1.attention"], cache["blocks.1.attn.hook_pattern"])


def test_interventions_nest_and_activations_see_them(clock):
    run, tokens = clock
    plain, unentered = run.model(tokens), run.ablate("blocks.0")
    assert torch.equal(run.model(tokens), plain), unentered
    with run.ablate("blocks.0.attention"), run.ablate("blocks.0.mlp"):
        seen = run.activations(tokens, "embedding", "position", "blocks.0")
        with pytest.raises(ModelError, match="hooks"):
            run.to_transformer_lens()
    torch.testing.assert_close(seen["blocks.0"], seen["embedding"] + seen["position"])


def test_mistakes_are_named_and_leave_no_hook(clock):
    run, tokens = clock
    plain = run.model(tokens)
    for intervene, cause in [
        (lambda: run.ablate("blocks.0.atention"), r"nearest are \['blocks.0.attention'"),
        (lambda: run.ablate("blocks"), "only holds other modules"),
        (lambda: run.ablate("blocks.0.mlp", heads=[0]), "needs an attention module"),
        (lambda: run.ablate("blocks.0.attention", heads=[4]), "has 4 heads"),
        (lambda: run.ablate("blocks.0.attention.pattern", units=[0]), "Give `index`"),
        (lambda: run.patch("blocks.0.mlp", tokens[:3]), r"was \[3, 3, 16\]"),
    ]:
        with pytest.raises(MeasurementError, match=cause), intervene():
            run.model(tokens)
        assert torch.equal(run.model(tokens), plain)


@pytest.mark.parametrize(
    ("model_type", "attention", "projection"),
    [("llama", "model.layers.1.self_attn", "o_proj"), ("gpt2", "transformer.h.1.attn", "c_proj")],
)
def test_heads_and_patterns_of_hugging_faces_models(model_type, attention, projection):
    tiny_language_model("tiny-lm", model_type)
    fit("hf-lm", *OFF, steps=1)
    run = load_run("run")
    tokens, cut = run.data.split("val")[0], copy.deepcopy(run.network)
    cut.set_attn_implementation("eager")
    expected = cut(tokens, output_attentions=True).attentions[1]
    torch.testing.assert_close(run.attention(tokens)[attention], expected)

    weight = cut.get_submodule(f"{attention}.{projection}").weight.data
    (weight if model_type == "gpt2" else weight.T)[4:8] = 0
    with run.ablate(attention, heads=[1]):
        torch.testing.assert_close(run.model(tokens), cut(tokens).logits, rtol=0, atol=1e-4)
    with pytest.raises(ModelError, match="gaugelab export"):
        run.to_transformer_lens()


def test_an_image_model_is_read_on_its_runs_own_images():
    fit("vit-quick", *OFF, steps=1)
    run = load_run("run")
    images = run.data.split("val")[0]
    torch.testing.assert_close(run.activations(images, "head")["head"], run.model(images))
    pattern = run.attention(images)["blocks.3.attn"]
    torch.testing.assert_close(pattern.sum(-1), torch.ones(7, 3, 16))
    with run.patch("blocks.3", images.flip(0)):
        found = run.model(images)
    torch.testing.assert_close(found, run.model(images).flip(0))


def test_an_activation_is_read_before_the_next_layer_overwrites_it():
    network = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.ReLU(inplace=True))
    inputs = torch.randn(2, 3)
    assert torch.equal(activations(network, network, inputs, ["0"])["0"], network[0](inputs))


def test_the_attention_figure_shows_each_head():
    pattern = torch.rand(2, 5, 3, 3)
    figure = figures.attention_heads(pattern, ["a", "$b", "="])
    shown = [axis.images[0].get_array() for axis in figure.axes if axis.images]
    np.testing.assert_allclose(shown, pattern.mean(0))
    assert [label.get_text() for label in figure.axes[4].get_xticklabels()] == ["a", "$b", "="]


def test_the_transformer_lens_copy_matches_under_every_option():
    options = {
        "norm": ["none", "layer", "rms"],
        "activation": ["relu", "squared_relu", "gelu", "swiglu"],
        "positions": ["learned", "rope"],
        "bias": [False, True],
    }
    tokens = torch.randint(11, (4, 6))
    for values in product(*options.values()):
        config = TransformerConfig(2, 24, 3, 2, **dict(zip(options, values, strict=True)))
        network = Transformer(11, 6, 9, config, "all")
        for parameter in (p for p in network.parameters() if p.ndim == 1):
            parameter.data += 0.2 * torch.randn_like(parameter)
        if (config.activation, config.bias) == ("swiglu", True):
            with pytest.raises(ModelError, match="swiglu with bias"):
                to_transformer_lens(network)
            continue
        found = to_transformer_lens(network)(tokens)
        torch.testing.assert_close(found, network(tokens), rtol=0, atol=1e-5)

    network = SequenceClassifier(11, 6, 9, TransformerConfig(width=8), [3, 5]).network
    found = to_transformer_lens(network)(tokens)[:, -1]
    torch.testing.assert_close(found, network(tokens), rtol=0, atol=1e-5)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_lens", None)
    with pytest.raises(ModelError, match="`lens` extra"):
        to_transformer_lens(Transformer(3, 3, 3))
