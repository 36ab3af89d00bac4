"""What `make gpu-check` runs. The CPU cases keep these tests honest where there is no GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from linear_networks import network
from runs import assert_same_training
from twins import TARGETS, TOKENS, train, transformer

from gaugelab.callbacks import fisher_spectrum, learning_coefficient, singular_orders
from gaugelab.optim import (
    DDCAdam,
    DDCKronMuon,
    DDCMuon,
    DDCShampoo,
    align,
    find_gauges,
    param_groups,
)

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=NEEDS_GPU)]
)


@pytest.mark.parametrize("base", [DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon])
@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_a_twin_on_the_device_agrees_with_one_on_the_host(device, base, positions):
    host, results = transformer(positions=positions), []
    for model, where in ((copy.deepcopy(host).to(device), device), (host, "cpu")):
        x, y = TOKENS.to(where), TARGETS.to(where)
        gauges = find_gauges(model, x[:2], logits=True)
        for gauge in gauges:
            gauge.randomize_()
        optimizer = base(param_groups(model), gauges, max_grad_norm=0.5)
        train(model, optimizer, 25, lambda model, x=x, y=y: F.cross_entropy(model(x), y))
        spectrum = fisher_spectrum(model, x, top_k=3, gauges=gauges, tolerance=1e-9)
        results.append((model(x).log_softmax(-1).cpu(), spectrum.eigenvalues))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9)


def test_the_geometry_on_the_device(device):
    model, inputs, targets = (x.to(device) for x in network((5, 3, 5), 0))
    found = learning_coefficient(model, inputs, targets, likelihood="gaussian")
    assert found.mean == pytest.approx(6.5, rel=0.1)

    twin, tokens = copy.deepcopy(reference := transformer().to(device)), TOKENS.to(device)
    for gauge in find_gauges(twin, tokens[:2], logits=True):
        gauge.randomize_()
    aligned = align(twin, reference, tokens[:4], logits=True)
    torch.testing.assert_close(aligned.state_dict(), reference.state_dict())
    orders = [scan.order for scan in singular_orders(twin, tokens).values()]
    assert orders == pytest.approx([2] * 6, abs=0.05)


@pytest.mark.parametrize("config", ["clock", "ordinal", "pfe", "jepa-mlp", "lm-quick", "vit-quick"])
def test_each_family_in_bfloat16_follows_float32_on_the_host(device, config):
    options = [f"--trainer.accelerator={device}", "--trainer.precision=bf16-mixed"]
    assert_same_training(config, options)


@pytest.mark.parametrize("optimizer", ["DDCAdam", "DDCMuon", "torch.optim.AdamW"])
def test_a_compiled_step_follows_an_eager_one_on_the_host(device, optimizer):
    options = [f"--trainer.accelerator={device}", "--model.compile=step"]
    assert_same_training("clock", options, [f"--model.optimizer={optimizer}"])
