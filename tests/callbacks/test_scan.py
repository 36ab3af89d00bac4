"""The singular order at one checkpoint, where it is known."""

import pytest
import torch
from linear_networks import network, unbalance_
from torch import nn
from twins import TOKENS, gauges_of, transformer

from gaugelab.callbacks import MeasurementError, figures, singular_orders
from gaugelab.lightning_modules.networks.blocks import SquaredReLU


def orders(*args, **options):
    return {name: scan.order for name, scan in singular_orders(*args, **options).items()}


@pytest.mark.parametrize("depth", [2, 3, 4, 5])
def test_a_linear_network_has_its_depth_as_its_order(depth):
    model, inputs, _ = network((6, *[7] * (depth - 1), 5), 4, samples=64)
    values = torch.linalg.svdvals(model(torch.eye(6)).detach())
    (scan,) = singular_orders(unbalance_(model), inputs, likelihood="gaussian").values()
    assert scan.order == pytest.approx(depth, abs=0.02)
    assert scan.distance == pytest.approx(float(values[3] / values[0]) ** (1 / depth), rel=1e-3)


def test_several_equally_weak_directions_read_as_one():
    model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(3)))
    for layer in model:
        layer.weight.data = torch.tensor([1, 1, 0.05, 0.05, 0.05]).diag()
    found = orders(model, torch.randn(64, 5), likelihood="gaussian")
    assert found == pytest.approx({"0": 3}, abs=0.02)


@pytest.mark.parametrize(
    ("activation", "order"), [(nn.ReLU, 2), (SquaredReLU, 3), (nn.GELU, 2), (nn.Tanh, 2)]
)
def test_a_unit_has_one_more_than_its_activations_degree(activation, order):
    model = nn.Sequential(nn.Linear(5, 12), activation(), nn.Linear(12, 4))
    assert orders(model, torch.randn(64, 5)) == pytest.approx({"0": order}, abs=0.05)


def test_a_unit_that_never_fires_is_passed_over():
    model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 4))
    model[0].weight.data[3], model[0].bias.data[3] = 0, -1e-4
    assert orders(model, torch.randn(64, 5)) == pytest.approx({"0": 2}, abs=0.05)


@pytest.mark.parametrize(
    ("options", "units"),
    [
        ({"activation": "squared_relu", "positions": "rope"}, "up"),
        ({"activation": "swiglu"}, "gate"),
    ],
)
def test_a_transformer_reads_the_same_all_over_its_orbit(options, units):
    model = transformer(depth=1, **options)
    expected = {"attention.query": 2, "attention.value": 2, f"mlp.{units}": 3}
    scans = singular_orders(model, TOKENS, chunk_size=40)
    found = {name.removeprefix("blocks.0."): scan.order for name, scan in scans.items()}
    assert found == pytest.approx(expected, abs=0.05)
    for gauge in gauges_of(model):
        gauge.randomize_()
    for name, scan in singular_orders(model, TOKENS).items():
        torch.testing.assert_close(scan.fisher, scans[name].fisher, rtol=1e-5, atol=0)
    assert len(figures.order_scans(scans).axes[0].lines) == 3


def test_a_direction_of_ones_own_has_the_exact_fisher():
    """The output is `t^2 b a x`, so the Fisher along t is `4 t^2 mean((b a x)^2)`."""
    model = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Linear(1, 1, bias=False))
    inputs, whole = torch.randn(20, 3), {"all": dict(model.named_parameters())}
    scan = singular_orders(model, inputs, directions=whole, likelihood="gaussian")["all"]
    expected = 4 * scan.distances**2 * model(inputs).detach().square().mean()
    torch.testing.assert_close(scan.fisher, expected, rtol=1e-5, atol=0)


def test_a_regular_direction_is_not_readable_and_a_wrong_one_is_refused():
    model, inputs = nn.Linear(3, 2), torch.randn(20, 3)
    assert orders(model, inputs, directions={"bias": {"bias": model.bias}}) == {"bias": None}
    with pytest.raises(MeasurementError, match=r"no parameter bias of \(3,\)"):
        singular_orders(model, inputs, directions={"bias": {"bias": torch.ones(3)}})
