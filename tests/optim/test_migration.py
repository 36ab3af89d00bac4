"""States of format 1 whose layout has changed: a kernel's momentum, and stacked experts.

The release wrote `optimizers.pt` by running this file, which must not be repeated with other code.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import train

from gaugelab.optim import DDCMuon, DDCShampoo, find_gauges, param_groups

KEPT = Path(__file__).resolve().parents[1] / "checkpoints/format-1/optimizers.pt"
IMAGES = torch.randn(16, 4, 3, 3, generator=torch.Generator().manual_seed(0))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(2, 5, 4))

    def forward(self, x):
        return torch.einsum("eoi,bi->beo", self.experts, x).tanh().sum(1)


def build(base, layer):
    hidden = [nn.Conv2d(4, 5, 3), nn.ReLU(), nn.Flatten()]
    if layer == "experts":
        hidden = [nn.Flatten(), nn.Linear(36, 4), nn.Tanh(), Experts()]
    model = nn.Sequential(*hidden, nn.Linear(5, 3))
    return model, base(param_groups(model), find_gauges(model, IMAGES, logits=True), lr=0.02)


def loss(model):
    return F.cross_entropy(model(IMAGES), torch.arange(16) % 3)


def resumed(base, layer):
    kept = torch.load(KEPT, weights_only=True)[base.__name__, layer]
    model, optimizer = build(base, layer)
    model.load_state_dict(kept["weights"])
    optimizer.load_state_dict(kept["state"])
    return model, optimizer, kept


@pytest.mark.parametrize("base", [DDCMuon, DDCShampoo])
def test_a_convolution_takes_the_step_that_the_release_took(base):
    model, optimizer, kept = resumed(base, "convolution")
    train(model, optimizer, 1, loss)
    torch.testing.assert_close(model.state_dict(), kept["next"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("base", [DDCMuon, DDCShampoo])
def test_experts_keep_their_momentum(base):
    model, optimizer, kept = resumed(base, "experts")
    train(model, optimizer, 1, loss)
    expected = kept["state"]["state"][1]["momentum"].view(2, 5, 4).lerp(model[3].experts.grad, 0.05)
    torch.testing.assert_close(optimizer.state[model[3].experts]["momentum"], expected)


if __name__ == "__main__":
    from copy import deepcopy

    torch.manual_seed(0)
    written = {}
    for base in (DDCMuon, DDCShampoo):
        for layer in ("convolution", "experts"):
            model, optimizer = build(base, layer)
            train(model, optimizer, 3, loss)
            kept = deepcopy({"weights": model.state_dict(), "state": optimizer.state_dict()})
            train(model, optimizer, 1, loss)
            written[base.__name__, layer] = kept | {"next": model.state_dict()}
    torch.save(written, KEPT)
