import sys

import pytest
import torch

from gaugelab.lightning_modules import HuggingFaceLanguageModel, ModelError

LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
GPT2 = {"n_embd": 16, "n_head": 2}


@pytest.mark.parametrize(("model_type", "shape"), [("llama", LLAMA), ("gpt2", GPT2)])
def test_the_loss_is_transformers_own_and_the_gauges_are_found(model_type, shape):
    module = HuggingFaceLanguageModel(50, 9, model_type, shape | {"num_hidden_layers": 1}).eval()
    tokens = torch.randint(50, (3, 9))
    found = module.score((tokens[:, :-1], tokens[:, 1:]))["loss"].mean()
    torch.testing.assert_close(found, module.network(tokens, labels=tokens).loss)
    assert {"rotation", "norm_scale"} <= {gauge.kind for gauge in module.symmetries}


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("lama", {}, "no causal language model of type 'lama'"),
        ("resnet", {}, "no causal language model"),
        ("llama", {"hiden_size": 8}, "no option 'hiden_size'"),
        ("gpt2", {"n_embd": 16, "n_head": 3}, "does not take these options"),
    ],
)
def test_a_mistake_is_named(model_type, options, cause):
    with pytest.raises(ModelError, match=cause):
        HuggingFaceLanguageModel(50, 9, model_type, options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match="`hf` extra"):
        HuggingFaceLanguageModel(50, 9)
