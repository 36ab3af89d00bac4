"""Tiny models from transformers and timm: their losses' positions, checkpointing and experts."""

import pytest
import timm
import torch
import transformers
from lightning.pytorch import LightningModule, Trainer
from marks import quick_only
from test_isolation import measurements
from test_layers import QUIET
from torch.utils.data import DataLoader

from gaugelab.callbacks import FisherSpectrum, fisher_spectrum, layer_spectra
from gaugelab.optim import find_gauges, verify_gauges

SIZES = {
    "vocab_size": 12,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = torch.randint(1, 12, (4, 6), generator=torch.Generator().manual_seed(0))
MODELS = {
    "LlamaForCausalLM": {},
    "GPT2LMHeadModel": {"bos_token_id": 0, "eos_token_id": 0},
    "BertLMHeadModel": {"is_decoder": True},
    "BertForMaskedLM": {},
    "LlamaForTokenClassification": {"num_labels": 12},
    "T5ForConditionalGeneration": {
        "d_kv": 4,
        "d_ff": 8,
        "num_decoder_layers": 1,
        "decoder_start_token_id": 0,
    },
}


def build(name, **options):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES | options)).eval()


def positions_in_the_loss(model, batch):
    """Where the model's own loss has a gradient."""
    output = model(**batch)
    return torch.autograd.grad(output.loss, output.logits)[0].any(-1)


class Wrapper(LightningModule):
    def __init__(self, model, passes_labels=True):
        super().__init__()
        self.model, self.passes_labels = model, passes_labels

    def forward(self, input_ids, labels=None):
        return self.model(input_ids, labels=labels if self.passes_labels else None).logits

    def validation_step(self, batch):
        pass


def top_eigenvalue(module, batch):
    trainer = Trainer(callbacks=[FisherSpectrum(1, tolerance=1e-5, chunk_size=3)], **QUIET)
    trainer.validate(module, DataLoader([batch], batch_size=None), verbose=False)
    return float(trainer.callback_metrics["fisher/lambda_max"])


@pytest.mark.parametrize(
    "name", quick_only(["GPT2LMHeadModel", "T5ForConditionalGeneration"], MODELS)
)
def test_the_fisher_counts_the_positions_that_the_loss_counts(name):
    model, labels = build(name, **MODELS[name]), TOKENS.clone()
    labels[:, :2] = labels[0, 4:] = -100
    batch = {"input_ids": TOKENS, "labels": labels}
    mask = positions_in_the_loss(model, batch)
    is_causal = "Causal" in name or "LMHead" in name
    assert torch.equal(mask, labels != -100) != is_causal
    expected = fisher_spectrum(model, batch, top_k=1, tolerance=1e-5, mask=mask).eigenvalues
    found = [top_eigenvalue(Wrapper(model), batch)]
    found.append(float(fisher_spectrum(model, batch, top_k=1, tolerance=1e-5).eigenvalues))
    if "T5" not in name:  # the loss is computed in the step, out of the probe's sight
        found.append(top_eigenvalue(Wrapper(model, passes_labels=False), batch))
        found.append(top_eigenvalue(Wrapper(model), (TOKENS, labels)))
    assert found == pytest.approx([float(expected)] * len(found), rel=3e-5)


def test_a_causal_model_with_no_ignored_label_and_with_targets_shifted_already():
    model = build("LlamaForCausalLM")
    shorter = fisher_spectrum(model, TOKENS[:, :-1], top_k=1, tolerance=1e-5).eigenvalues
    shifted = TOKENS.roll(-1, 1).index_fill(1, torch.tensor([5]), -100)
    for batch in ({"input_ids": TOKENS, "labels": TOKENS}, (TOKENS, shifted)):
        assert top_eigenvalue(Wrapper(model), batch) == pytest.approx(float(shorter), rel=3e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_checkpointing_changes_nothing(reentrant):
    model = build("LlamaForCausalLM").train()
    model.train = lambda mode=True: model  # it checkpoints only in train mode
    expected = measurements(model, TOKENS)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert measurements(model, TOKENS) == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_timms_checkpointing_changes_nothing(reentrant, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
    model, x = timm.models.VisionTransformer(num_classes=3, **shape), torch.randn(4, 3, 8, 8)
    expected = measurements(model, x)
    model.set_grad_checkpointing()
    assert measurements(model, x) == expected


def test_experts_whose_kernel_has_no_float64():
    model = build("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4)
    gauges = find_gauges(model, TOKENS, logits=True)
    assert len(verify_gauges(model, TOKENS, gauges, logits=True)) >= 3
    found, top = layer_spectra(model, TOKENS), fisher_spectrum(model, TOKENS, top_k=2).eigenvalues
    assert "model.layers.0.mlp.experts" in found.left_out
    model.set_experts_implementation("eager")  # a loop over the experts, which has float64
    expected = layer_spectra(model, TOKENS)
    assert len(found) == 5
    for name, layer in expected.items():
        for key, values in vars(layer).items():
            torch.testing.assert_close(
                vars(found[name])[key], values, rtol=0, atol=1e-5 * values[0]
            )
    eager = fisher_spectrum(model, TOKENS, top_k=2).eigenvalues
    torch.testing.assert_close(top, eager, rtol=1e-3, atol=0)
