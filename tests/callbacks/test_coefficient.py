"""The learning coefficient against exact values, and what it says when it has none to give."""

import copy
import math

import lightning as L
import pytest
import torch
import transformers as hf
from linear_networks import exact_coefficient, network, random_shape, unbalance_
from marks import quick_only
from torch import nn
from torch.distributions import Bernoulli
from torch.utils.data import DataLoader, TensorDataset
from twins import TARGETS, TOKENS, gauges_of, train, transformer

from gaugelab.callbacks import (
    LearningCoefficient,
    MeasurementError,
    MeasurementWarning,
    learning_coefficient,
)
from gaugelab.callbacks.measures.langevin import Chains
from gaugelab.callbacks.measures.restriction import owned_weights
from gaugelab.datamodules import ModularTable
from gaugelab.lightning_modules.networks import Transformer, TransformerConfig

QUICK = {"steps": 200, "chains": 2}
SHORT = {"steps": 400, "chains": 32}
DOUBTS = pytest.mark.filterwarnings("ignore::gaugelab.callbacks.MeasurementWarning")


def gaussian(model, inputs, targets, **options):
    return learning_coefficient(model, inputs, targets, likelihood="gaussian", **options)


def regression(samples=2000, noise=1.0):
    model, inputs = nn.Linear(10, 3), torch.randn(samples, 10)
    return model, inputs, model(inputs).detach() + noise * torch.randn(samples, 3)


@pytest.mark.parametrize(
    ("widths", "rank", "expected"),
    [((5, 3, 5), 0, 6.5), ((20, 15, 25, 20), 5, 150), ((1, 1, 1), 0, 0.5), ((4, 9, 6), 4, 12)],
)
def test_the_formula_gives_known_values(widths, rank, expected):
    assert exact_coefficient(widths, rank) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("widths", "rank"), quick_only([((5, 3, 5), 0)], [((5, 3, 5), 0), ((20, 15, 25, 20), 5)])
)
def test_a_deep_linear_network_reads_its_exact_value(widths, rank):
    found = gaussian(*network(widths, rank), steps=1000, chains=16)
    assert found.mean == pytest.approx(exact_coefficient(widths, rank), rel=0.1)
    assert 0 < found.error < 0.03 * found.mean


@pytest.mark.slow
def test_twenty_random_linear_networks():
    errors = []
    for seed in range(200, 220):
        widths, rank = random_shape(seed)
        model, inputs, targets = network(widths, rank, seed)
        found = gaussian(unbalance_(model, seed), inputs, targets)
        errors.append(abs(found.mean / exact_coefficient(widths, rank) - 1))
    assert torch.tensor(errors).median() < 0.1
    assert all(error < 0.2 for error in errors)


@pytest.mark.parametrize("noise", [0.0, 5.0])
def test_linear_regression_has_half_its_dimension(noise):
    assert gaussian(*regression(noise=noise), **SHORT).mean == pytest.approx(33 / 2, rel=0.05)


def test_a_model_in_sixteen_bits_is_sampled_in_float32():
    model, inputs, _ = regression(20_000)
    nn.init.constant_(model.weight, 8)  # bfloat16's spacing there is three times a chain's reach
    found = gaussian(model.bfloat16(), inputs.bfloat16(), None, **SHORT)
    assert found.mean == pytest.approx(33 / 2, rel=0.05)


def test_logistic_regression_has_half_its_dimension_less_the_logit_shift():
    model, inputs = nn.Linear(6, 4), torch.randn(5000, 6)
    targets = torch.multinomial(model(inputs).softmax(1), 1)[:, 0]
    found = learning_coefficient(model, inputs, targets, **SHORT)
    assert found.mean == pytest.approx(7 * 3 / 2, rel=0.05)


def test_a_likelihood_of_ones_own():
    model, inputs = nn.Linear(6, 2), torch.randn(5000, 6)
    targets = Bernoulli(logits=model(inputs)).sample()
    found = learning_coefficient(
        model, inputs, targets, likelihood=lambda x: Bernoulli(logits=x), **SHORT
    )
    assert found.mean == pytest.approx(7, rel=0.05)


def test_a_fixed_localization_gives_the_gaussian_integral():
    """Each eigenvalue a of `n beta` times the Fisher adds `a / (a + localization) / 2`."""
    model = nn.Linear(20, 1, bias=False)
    inputs = torch.randn(1000, 20) * torch.logspace(-2, 0, 20)
    stiffness = torch.linalg.eigvalsh(inputs.T @ inputs) / math.log(1000)
    found = gaussian(
        model, inputs, None, localization=7.0, batch_size=32, **SHORT | {"steps": 1000}
    )
    assert found.localization == 7
    assert abs(found.mean - (stiffness / (stiffness + 7)).sum() / 2) < 4 * found.error < 0.3


def test_the_heating_by_a_noisy_gradient_is_measured():
    class Noisy:
        def next_batch(self):
            pass

        def evaluate(self, x):
            return x.square().sum(1) / 2, x + 0.5 * torch.randn_like(x)

    chains = Chains(Noisy(), torch.zeros(200), range(8))
    chains.run(200, 0.3, 0.0)
    stage = chains.run(1000, 0.3, 0.0)
    assert stage.energies.mean() > 115
    assert stage.energies.mean() - stage.heating.mean() == pytest.approx(100, rel=0.02)


@DOUBTS
def test_a_noisy_batch_at_the_end_of_a_stage_is_not_taken_for_divergence():
    model, inputs = nn.Linear(30, 1, bias=False), torch.randn(300, 30)
    found = gaussian(model, inputs, None, batch_size=1, steps=200, chains=2, localization=30.0)
    assert math.isfinite(found.reading)
    assert found.step_size > 1e-3


@pytest.mark.slow
def test_linear_twins_agree_though_their_layers_differ_by_invertible_matrices():
    model, inputs, targets = network((8, 12, 6, 9), 3)
    twin = unbalance_(copy.deepcopy(model), spread=1.5)
    expected, found = (gaussian(m, inputs, targets, **SHORT).mean for m in (model, twin))
    assert found == pytest.approx(expected, rel=0.02)
    assert abs(gaussian(twin, inputs, None, gauges=[], **SHORT).reading / expected - 1) > 0.05


@DOUBTS
def test_transformer_twins_agree():
    model = transformer(depth=1)
    train(model, torch.optim.AdamW(model.parameters(), 1e-2), 100)
    expected = learning_coefficient(model, TOKENS, TARGETS, **QUICK).reading
    for gauge in gauges_of(model):
        gauge.randomize_(2)
    found = learning_coefficient(model, TOKENS, TARGETS, **QUICK).reading
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("samples", [500, 20_000])
@pytest.mark.parametrize("place", ["slope", "saddle"])
def test_weights_that_are_no_minimum_get_no_number(place, samples):
    model, inputs, targets = network((6, 5, 6), 4, samples=samples)
    for layer in model:
        layer.weight.data = torch.randn_like(layer.weight) / 3 * (place == "slope")
    with pytest.warns(MeasurementWarning, match="no minimum"):
        found = gaussian(model, inputs, targets, **QUICK)
    assert math.isnan(found.mean)
    assert math.isfinite(found.reading)
    assert "no minimum" in repr(found)


@pytest.mark.slow
def test_an_untrained_network_on_a_table_is_no_minimum_though_its_gradient_is_all_noise():
    tokens, answers = ModularTable(59, train_fraction=0.5).split("train")
    torch.manual_seed(100)
    model = Transformer(60, 3, 59, TransformerConfig(width=64))
    with pytest.warns(MeasurementWarning, match="no minimum"):
        found = learning_coefficient(model, tokens, answers, batch_size=128, **QUICK)
    assert math.isnan(found.mean)


def test_chains_whose_reading_still_rises_get_no_number():
    model = nn.Linear(200, 1, bias=False)
    inputs = torch.randn(1000, 200) * torch.tensor([1.0] + [0.004] * 199)
    with pytest.warns(MeasurementWarning, match="not settled, as they read"):
        assert math.isnan(
            gaussian(model, inputs, None, localization=1e-6, steps=200, chains=32).mean
        )


def test_chains_that_are_still_spreading_get_no_number():
    """They read 0.5, for the one stiff direction. The others would add up to 99.5 in the end."""
    model = nn.Linear(200, 1, bias=False)
    inputs = torch.randn(1000, 200) * torch.tensor([1.0] + [1e-4] * 199)
    with pytest.warns(MeasurementWarning, match="squared distance still grew"):
        assert math.isnan(
            gaussian(model, inputs, None, localization=1e-9, steps=200, chains=32).mean
        )


def test_chains_that_always_diverge_get_no_number():
    class Cliff(nn.Linear):
        def forward(self, x):
            return super().forward(x) / (self.weight == 0).all()

    nn.init.zeros_((model := Cliff(3, 1)).weight)
    with pytest.warns(MeasurementWarning, match="diverged"):
        found = gaussian(model, torch.randn(50, 3), torch.randn(50), gauges=[], **QUICK)
    assert math.isnan(found.mean)


def test_one_module_alone():
    model, inputs, targets = network((6, 4, 7), 4)
    found = gaussian(model, inputs, targets, modules=["1"], **SHORT)
    assert found.mean == pytest.approx(4 * 7 / 2, rel=0.05)


@DOUBTS
@pytest.mark.slow
def test_one_head_alone():
    model = transformer(depth=1, bias=False)
    attention = model.blocks[0].attention
    masks = owned_weights(model, ["blocks.0.attention:1"], gauges_of(model))
    second = (torch.arange(16) >= 8)[:, None].expand(16, 16)
    for layer in (attention.query, attention.key, attention.value):
        assert torch.equal(masks.pop(layer.weight), second)
    assert torch.equal(masks.pop(attention.output.weight), second.T)
    assert not masks

    def estimate(*modules):
        return learning_coefficient(
            model, TOKENS, modules=modules, localization=1e3, steps=300, chains=8
        )

    heads = ["blocks.0.attention:0", "blocks.0.attention:1"]
    whole, first, second = estimate("blocks.0.attention"), estimate(heads[0]), estimate(heads[1])
    assert estimate(*heads).mean == pytest.approx(whole.mean)
    # So near the weights the loss is quadratic, and the prior keeps the heads independent.
    error = math.hypot(whole.error, first.error, second.error)
    assert abs(first.mean + second.mean - whole.mean) < 3 * error < whole.mean / 3


@DOUBTS
def test_a_model_that_cannot_be_batched_reads_the_same():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.weight.sum() < 1e9 else x

    model, inputs, targets = regression()
    (branching := Branching(10, 3)).load_state_dict(model.state_dict())
    expected, found = (gaussian(m, inputs, targets, **QUICK).reading for m in (model, branching))
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@DOUBTS
def test_a_hugging_face_model_counts_only_what_its_labels_do():
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=11, n_positions=4, **shape))
    labels = TOKENS.masked_fill(torch.arange(4) == 3, -100)
    options = {"localization": 100.0, "gauges": []} | QUICK
    found = learning_coefficient(model, {"input_ids": TOKENS, "labels": labels}, **options)
    expected = learning_coefficient(model, TOKENS[:, :2], TOKENS[:, 1:3], **options)
    assert found.reading == pytest.approx(expected.reading, rel=1e-3)
    assert found.descent == pytest.approx(expected.descent, rel=0.05)


@DOUBTS
def test_nothing_is_disturbed_and_a_seed_fixes_the_result():
    model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 4))
    inputs, targets = torch.randn(40, 3), torch.randint(4, (40,))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    expected = learning_coefficient(model, inputs, targets, **QUICK).reading
    with torch.inference_mode():
        assert learning_coefficient(model, inputs.clone(), targets, **QUICK).reading == expected
    assert learning_coefficient(model, inputs, targets, seed=1, **QUICK).reading != expected
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 10}, "steps must be at least 200"),
        ({"chains": 1}, "chains must be at least 2"),
        ({"localization": 0}, "localization must be positive"),
        ({"likelihood": "normal"}, "not 'normal'"),
        ({"modules": ["block.0"]}, "Did you mean blocks.0?"),
        ({"modules": ["blocks.0.attention:2"]}, "from 0 to 1"),
        ({"modules": ["blocks.0.mlp:0"]}, "one attention layer"),
        ({"modules": ["blocks.0.mlp.neurons"]}, "no trainable parameter"),
        ({"targets": TARGETS[:5]}, r"one length, not \[5, 64\]"),
        ({"targets": TOKENS}, "do not fit outputs"),
        ({"targets": TARGETS + 1}, "class 11, but the model has 11"),
        ({"inputs": TOKENS[:3], "targets": None}, "3 samples are too few"),
        ({"chains": 10**9}, "GB"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(MeasurementError, match=message):
        learning_coefficient(transformer(), **{"inputs": TOKENS, "targets": TARGETS} | options)


class Stranger(L.LightningModule):
    likelihood = "gaussian"

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(10, 3)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        self.log("train_loss", loss := (self(batch[0]) - batch[1]).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def test_the_callback_on_a_strangers_module_and_loader(caplog):
    loader = DataLoader(TensorDataset(*regression(1000)[1:]), batch_size=1000)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    callback = LearningCoefficient(every=20, batch_size=64, **SHORT)
    trainer = L.Trainer(max_steps=20, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(Stranger(), loader)
    assert trainer.callback_metrics["llc/mean"] == pytest.approx(33 / 2, rel=0.1)
    curves = callback.state_dict()["curves"]
    assert math.isnan(curves["llc/mean"][0])
    assert "at step 0: the weights are no minimum" in caplog.text
    assert list(curves["train_loss"]) == [20]
