import sys

import pytest
import torch
import transformers
from lightning.pytorch import Trainer
from tiny_models import tiny_language_model
from torch.utils.data import DataLoader

from gaugelab.callbacks import FisherSpectrum, GaugeDrift
from gaugelab.lightning_modules import GaugedModule, HuggingFaceLanguageModel, ModelError
from gaugelab.lightning_modules.means import mean_of

LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
GPT2 = {"n_embd": 16, "n_head": 2}


@pytest.mark.parametrize(("model_type", "shape"), [("llama", LLAMA), ("gpt2", GPT2)])
def test_the_loss_is_transformers_own_and_the_gauges_are_found(model_type, shape):
    module = HuggingFaceLanguageModel(
        50, 9, model_type=model_type, options=shape | {"num_hidden_layers": 1}
    ).eval()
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
        HuggingFaceLanguageModel(50, 9, model_type=model_type, options=options)


@pytest.mark.parametrize("library", ["transformers", "peft"])
def test_a_missing_extra_is_named(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModelError, match=f"needs {library}.*`hf` extra"):
        HuggingFaceLanguageModel(50, 9, model_type="gpt2", options=GPT2, lora_rank=1)


class Wrapped(GaugedModule):
    def __init__(self, network, example):
        super().__init__()
        self.network, self.example = network, example

    def example_input(self):
        return self.example


def padded_batch(labels=None):
    tokens, mask = torch.randint(3, 50, (6, 7)), torch.ones(6, 7, dtype=torch.long)
    mask[0, 4:] = mask[1, 2:] = 0
    labels = tokens.masked_fill(mask == 0, -100) if labels is None else labels
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize(
    ("head", "model_type", "labels"),
    [
        ("CausalLM", "llama", None),
        ("MaskedLM", "bert", None),
        ("SequenceClassification", "bert", torch.tensor([0, 1, 1, 0, 1, 1])),
        ("Seq2SeqLM", "t5", torch.arange(24).view(6, 4)),
    ],
)
def test_a_dict_batch_has_the_loss_of_transformers(head, model_type, labels):
    shape = LLAMA if model_type != "t5" else {"d_model": 8, "d_ff": 8, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=50, **shape)
    config.num_hidden_layers = 1
    network = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    batch = padded_batch(labels)
    module, expected = Wrapped(network, None), network(**batch).loss
    torch.testing.assert_close(module.score(batch)["loss"].mean(), expected)
    torch.testing.assert_close(mean_of(module.train_score(batch), "loss"), expected)


def test_a_pretrained_model_downloads_no_kernels():
    tiny_language_model("tiny-lm")
    assert not HuggingFaceLanguageModel(50, 9, name="tiny-lm").network.use_kernels


@pytest.mark.parametrize("kind", ["hugging face", "plain"])
def test_dict_batches_train_under_the_callbacks(kind):
    if kind == "plain":
        module = Wrapped(torch.nn.Linear(4, 3), torch.randn(2, 4))
        batch = {"input": torch.randn(6, 4), "labels": torch.tensor([0, 1, 2, 0, -100, 1])}
    else:
        options = LLAMA | {"num_hidden_layers": 1}
        module, batch = (
            HuggingFaceLanguageModel(50, 9, None, False, "llama", options),
            padded_batch(),
        )
    before = module.score(batch)["loss"].mean()
    loader = DataLoader([{k: v[i] for k, v in batch.items()} for i in range(6)], batch_size=6)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [GaugeDrift(every=5), FisherSpectrum(top_k=1, every=5)]
    trainer = Trainer(max_steps=5, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(module, loader, loader)
    assert trainer.callback_metrics["val/loss"] < before
    assert trainer.callback_metrics["fisher/lambda_max"] > 0
    assert trainer.predict(module, loader)[0]["predictions"].shape == batch["labels"].shape
    with pytest.raises(ModelError, match="needs `labels`"):
        module.score({"input": torch.ones(1)})
