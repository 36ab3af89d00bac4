"""Drift and leak on motions whose answer is known."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import gauges_of, train, transformer

from gaugelab.callbacks.measures.drift import drift, leak, origin, positions
from gaugelab.optim import KINDS, DDCAdam, find_gauges


def test_known_moves_along_each_orbit():
    model = transformer(depth=1, positions="rope", bias=False, norm="rms")
    gauges, block = gauges_of(model), model.blocks[0]
    start = origin(positions(gauges))
    assert drift(start, positions(gauges)) == pytest.approx(dict.fromkeys(KINDS, 0), abs=1e-12)

    turn = torch.tensor([[math.cos(0.3), -math.sin(0.3)], [math.sin(0.3), math.cos(0.3)]]).double()
    planes = torch.block_diag(*[torch.kron(turn, torch.eye(4))] * 2)
    with torch.no_grad():
        model.head.weight += 0.5
        block.mlp.up.weight *= 2
        block.mlp.down.weight /= 2
        for layer in (block.attention.query, block.attention.key, block.attention.value):
            layer.weight.copy_(planes @ layer.weight / 3)
        block.attention.output.weight.copy_(block.attention.output.weight @ planes.T)
        block.attention_norm.weight *= 3
    expected = {
        "logit_shift": 0.5,
        "rescale": math.log(4),
        # One norm of three moved by log 9; the columns of another were doubled by the rescaling.
        "norm_scale": math.sqrt((math.log(9) ** 2 + math.log(2) ** 2) / 3),
        "rotation": 0.3,
        "rope_rotation": 0.3,
    }
    assert drift(start, positions(gauges)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_along_an_orbit_is_all_leak(kind):
    model = transformer(depth=1, positions="rope")
    gauges = gauges_of(model).only(kind)
    before = positions(gauges)
    for gauge in gauges:
        weights = [block.parameter.data[None] for block in gauge.blocks]
        gauge.action.flow_(weights, 1e-6 * gauge.action.random(weights, 1, None))
    assert leak(before, positions(gauges)) == pytest.approx({kind: 1}, rel=1e-4)


def test_growing_one_side_alone_is_half_vertical():
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)).double()
    gauges = find_gauges(model, torch.randn(8, 3))
    before = positions(gauges)
    model[2].weight.data *= 1 + 1e-6
    assert leak(before, positions(gauges)) == pytest.approx({"rescale": 0.5**0.5}, rel=1e-4)


def test_adamw_leaks_and_ddcadam_does_not():
    leaks = []
    for ddc in (False, True):
        model = transformer(positions="rope")
        gauges, settings = gauges_of(model), {"params": model.parameters(), "lr": 1e-4}
        optimizer = DDCAdam(gauges=gauges, **settings) if ddc else torch.optim.AdamW(**settings)
        train(model, optimizer, 5)
        before = positions(gauges)
        train(model, optimizer, 1)
        leaks.append(leak(before, positions(gauges)))
    assert all(leaks[0][kind] > 0.01 and leaks[1][kind] < 0.01 * leaks[0][kind] for kind in KINDS)


def test_units_that_die_under_decay_do_not_count():
    model, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(64, 4)
    model[0].bias.data[:3] = -9  # never active, so decay takes them to round-off
    gauges = find_gauges(model, x, logits=True)
    start, optimizer = (
        origin(positions(gauges)),
        DDCAdam(model.parameters(), gauges, lr=2e-2, weight_decay=3),
    )
    train(model, optimizer, 600, lambda model: F.cross_entropy(model(x), x[:, :3].argmax(1)))
    assert model[0].weight[:3].norm() < 1e-5
    assert drift(start, positions(gauges))["rescale"] < 1e-5


@pytest.mark.parametrize("scale", [1.0, 1e-5, 1e5])
def test_a_unit_is_dead_by_what_it_contributes_wherever_it_is_on_its_orbit(scale):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)).double()
    gauges, up, down = find_gauges(model, torch.randn(8, 3)), model[0], model[2]

    def multiply(unit, incoming, outgoing):
        up.weight.data[unit] *= incoming
        up.bias.data[unit] *= incoming
        down.weight.data[:, unit] *= outgoing

    multiply(1, scale, 1 / scale)
    start = origin(positions(gauges))
    multiply(0, 1e-3, 1e-7)
    multiply(1, 2, 1 / 2)
    before = positions(gauges)
    assert drift(start, before)["rescale"] == pytest.approx(math.log(4) / 4**0.5)
    multiply(0, 2, 1 / 2)  # all along the orbit, but dead
    multiply(1, 1, 1 + 1e-6)
    assert leak(before, positions(gauges))["rescale"] == pytest.approx(0.5**0.5, rel=1e-4)


def test_a_dead_head_has_no_angle():
    model = transformer(depth=1, bias=False, norm="none")
    gauges, attention = gauges_of(model), model.blocks[0].attention
    start = origin(positions(gauges))
    for layer in (attention.query, attention.key):
        layer.weight.data[:8].normal_(std=1e-9)
    assert drift(start, positions(gauges))["rotation"] == pytest.approx(0, abs=1e-6)
