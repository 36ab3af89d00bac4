"""Weights that hold one matrix for each expert."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import twin_gap

from gaugelab.optim import DDCAdam, DDCKronMuon, DDCMuon, DDCShampoo, find_gauges, param_groups


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.router = nn.RMSNorm(6), nn.Linear(6, 3, bias=False)
        self.gate_up = nn.Parameter(torch.randn(3, 20, 6) / 3)
        self.down = nn.Parameter(torch.randn(3, 6, 10) / 3)
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        normed = self.norm(x)
        gate, up = torch.einsum("eoi,bi->beo", self.gate_up, normed).chunk(2, -1)
        outputs = torch.einsum("eoi,bei->beo", self.down, F.silu(gate) * up)
        return self.head(x + (self.router(normed).softmax(1)[..., None] * outputs).sum(1))


MATRIX_RULES = [DDCMuon, DDCShampoo, DDCKronMuon, partial(DDCKronMuon, max_dim=0)]


@pytest.mark.parametrize("base", [DDCAdam, *MATRIX_RULES])
def test_every_experts_units_are_found_and_twins_agree(base):
    model, inputs = Mixture().double(), torch.randn(64, 6).double()
    gauges = find_gauges(model, inputs, logits=True)
    assert [gauge.dimension for gauge in gauges.only("rescale")] == [3 * 10]
    assert len(gauges.only("norm_scale")) == 1

    def loss(model):
        return F.cross_entropy(model(inputs), inputs[:, :4].argmax(1))

    build = partial(base, lr=3e-3)
    assert twin_gap(model, build, 30, gauges, loss, lambda m: m(inputs).log_softmax(1)) < 1e-9


@pytest.mark.parametrize("base", MATRIX_RULES)
def test_a_matrix_rule_steps_each_expert_as_a_matrix_of_its_own(base):
    model = Mixture().double()
    before = model.down.detach().clone()
    apart = [matrix.detach().clone().requires_grad_() for matrix in model.down]
    groups = [{"params": apart, "role": "hidden"}]
    optimizers = [base(param_groups(model), [], lr=0.1), base(groups, [], lr=0.1)]
    for grads in torch.randn(12, *model.down.shape, dtype=torch.float64):
        for parameter, grad in zip([model.down, *apart], [grads, *grads], strict=True):
            parameter.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (model.down - before).abs().max() > 0.1
    torch.testing.assert_close(model.down, torch.stack(apart), rtol=0, atol=1e-12)
