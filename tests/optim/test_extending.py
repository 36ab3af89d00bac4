"""A user's own base rule, and a user's own kind of gauge."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import train, transformer, twin_gap

from gaugelab.optim import DDC, DDCAdam, DDCMuon, Gauge, GaugeError, Gauges, Rule, param_groups
from gaugelab.optim.gauges import Action, Block
from gaugelab.optim.gauges.block import members_of

MANUAL = Path(__file__).resolve().parents[2] / "docs/extending.md"


@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_the_manuals_lion_is_short_and_its_twins_agree(positions):
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text("utf-8"), re.M | re.S)
    (code,) = (block for block in blocks if "class Lion" in block)
    exec(code, namespace := {})
    assert len(code.splitlines()) < 30
    build = partial(namespace["DDCLion"], lr=1e-3, weight_decay=0.1)
    assert twin_gap(transformer(positions=positions), build) < 1e-9


class Descent(Rule):
    def direction(self, grad, state, settings, step, pool):
        return grad.clone()


class DDCDescent(DDC):
    rule = Descent()


@pytest.mark.parametrize("vertical", ["frozen", "adam"])
def test_a_rule_needs_no_setting_but_its_rate(vertical):
    build = partial(DDCDescent, defaults={"lr": 0.1}, vertical=vertical)
    assert twin_gap(transformer(), build, steps=12) < 1e-9


@pytest.mark.parametrize("method", ["descend_", "whiten"])
def test_a_subclass_that_would_be_ignored_is_refused(method):
    with pytest.raises(GaugeError, match=f"defines {method}"):
        type("Mine", (DDCMuon,), {method: print})(param_groups(transformer()), [])


@dataclass(frozen=True, eq=False)
class Exchange(Action):
    """Two biases in a row: what one gains the other may lose."""

    kind = "exchange"
    stage = 0

    def flow_(self, weights, generator):
        weights[self.members[0].slot].add_(generator)
        weights[self.members[1].slot].sub_(generator)

    def vertical(self, weights, grads):
        return grads[self.members[0].slot] - grads[self.members[1].slot]

    def vertical_noise_scale(self, weights, grads):
        return grads[self.members[0].slot].norm(dim=1)

    def random(self, weights, spread, rng):
        return spread * torch.randn_like(weights[self.members[0].slot])

    def dimension(self, weights):
        return weights[self.members[0].slot].shape[1]

    def start(self, weights):
        return {}

    def mode(self, paths):
        return self.vertical(None, paths.weights) / 2

    def hold_(self, paths, state):
        self.flow_(paths.weights, state["mode"] - self.mode(paths))

    def leak(self, before, after):
        return 2 * (after.mode - before.mode).square().sum(), self.squared_length(after.weights)


def test_a_new_kind_of_gauge_has_its_mode_held():
    biases = nn.ParameterList(list(torch.randn(2, 5, dtype=torch.float64)))
    blocks = tuple(Block(bias) for bias in biases)
    gauges = Gauges([Gauge(Exchange(members_of(blocks)), blocks)], biases).only("exchange")
    difference = (biases[0] - biases[1]).detach()

    def loss(biases):
        return F.mse_loss(biases[0] + biases[1], torch.ones(5).double())

    before = loss(biases).item()
    assert train(biases, DDCAdam(biases, gauges, lr=0.1, weight_decay=0.1), 20, loss) < before / 2
    torch.testing.assert_close(biases[0] - biases[1], difference, rtol=0, atol=1e-14)
