"""The optimizers against literal references, and against torch's own."""

import copy
from functools import partial

import pytest
import reference
import torch
import torch.nn.functional as F
from torch import nn
from twins import gauges_of, log_probabilities, loss_of, train, transformer

from gaugelab.optim import DDCAdam, DDCMuon, DDCShampoo, find_gauges, param_groups
from gaugelab.optim.muon import newton_schulz


def assert_same(a, b, atol=1e-10):
    torch.testing.assert_close(list(a.parameters()), list(b.parameters()), rtol=0, atol=atol)


@pytest.mark.parametrize("refresh_every", [1, 5])
@pytest.mark.parametrize(
    ("base", "rule"),
    [(DDCAdam, reference.Adam), (DDCMuon, reference.Muon), (DDCShampoo, reference.Shampoo)],
)
def test_all_gauges_at_once_follow_the_literal_construction(base, rule, refresh_every):
    model = transformer(norm="rms", bias=False, width=8)
    gauges = gauges_of(model)
    for gauge in gauges:
        gauge.randomize_()
    literal = copy.deepcopy(model)
    groups = param_groups(model, decay_vectors=True)
    train(model, base(groups, gauges, lr=1e-2, weight_decay=0.1, refresh_every=refresh_every), 12)
    rule = partial(rule, refresh_every) if rule is reference.Shampoo else rule
    train(literal, reference.Reference(literal, rule, 1e-2, 0.1, refresh_every), 12)
    assert_same(model, literal)


@pytest.mark.parametrize("kind", ["rescale", "norm_scale"])
def test_log_norm_follows_the_papers_update(kind):
    """The paper leaves the mode to drift at second order, so the functions are compared."""
    first = [nn.Linear(5, 7, bias=False), nn.ReLU()] if kind == "rescale" else [nn.RMSNorm(5)]
    model = nn.Sequential(*first, nn.Linear(len(first[0].weight), 3, bias=False)).double()
    inputs, targets = torch.randn(20, 5).double(), torch.randn(20, 3).double()
    (gauge,) = find_gauges(model, inputs)
    assert gauge.kind == kind
    gauge.randomize_()
    literal, rules = copy.deepcopy(model), [reference.Adam() for _ in range(3)]

    def loss(model):
        return F.mse_loss(model(inputs), targets)

    options = {"lr": 1e-2, "weight_decay": 0.1, "scale_step": "log_norm"}
    train(model, DDCAdam(model.parameters(), [gauge], **options), 20, loss)
    a, b = literal.parameters()
    for _ in range(20):
        grad_a, grad_b = torch.autograd.grad(loss(literal), [a, b])
        blocks, grads = [a.data.view(len(a), -1), b.data.T], [grad_a.view(len(a), -1), grad_b.T]
        new_a, new_b = reference.log_norm_step(blocks, grads, rules, 1e-2, 0.1)
        a.data, b.data = new_a.view(a.shape), new_b.T
    torch.testing.assert_close(model(inputs), literal(inputs), rtol=0, atol=1e-11)


def test_the_logit_shift_follows_the_papers_update():
    model = nn.Linear(5, 4, bias=False).double()
    inputs, targets = torch.randn(20, 5).double(), torch.randint(4, (20,))
    weight, rule = model.weight.detach().clone(), reference.Adam()
    optimizer = DDCAdam(model.parameters(), find_gauges(model, inputs, logits=True), weight_decay=0)
    train(model, optimizer, 20, lambda model: F.cross_entropy(model(inputs), targets))
    horizontal = torch.eye(4).double() - 1 / 4
    for _ in range(20):
        grad = torch.func.grad(lambda w: F.cross_entropy(inputs @ w.T, targets))(weight)
        weight = weight - 1e-3 * horizontal @ rule(horizontal @ grad)
    torch.testing.assert_close(model.weight.data, weight, rtol=0, atol=1e-13)


@pytest.mark.parametrize("clip", [None, 0.1])
def test_without_gauges_ddcadam_is_adamw(clip):
    model = transformer(norm="rms", bias=False)
    peer, settings = copy.deepcopy(model), {"lr": 1e-2, "weight_decay": 0.3, "betas": (0.8, 0.95)}
    adamw = torch.optim.AdamW(peer.parameters(), **settings)
    if clip:
        adamw.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(peer.parameters(), clip) and None
        )
    train(model, DDCAdam(model.parameters(), [], max_grad_norm=clip, **settings), 50)
    train(peer, adamw, 50)
    assert_same(model, peer)


def test_with_gains_of_the_gain_size_ddcadam_follows_adamw_until_the_next_refresh():
    model = transformer(norm="rms", bias=False)
    for gauge in gauges_of(model).only("norm_scale"):
        gauge.blocks[0].parameter.data.fill_(1 / 4)
    peer, settings = copy.deepcopy(model), {"lr": 1e-2, "weight_decay": 0.3}
    gauges = gauges_of(model).only("norm_scale")
    train(model, DDCAdam(model.parameters(), gauges, refresh_every=10, **settings), 10)
    train(peer, torch.optim.AdamW(peer.parameters(), **settings), 10)
    assert (log_probabilities(model) - log_probabilities(peer)).abs().max() < 1e-10


@pytest.mark.parametrize("adjust_lr_fn", ["original", "match_rms_adamw"])
@pytest.mark.parametrize("nesterov", [True, False])
def test_without_gauges_ddcmuon_is_torchs_muon_to_bfloat16(adjust_lr_fn, nesterov):
    start = [torch.randn(shape) for shape in [(24, 24), (48, 16), (16, 48)]]
    ours, theirs = ([w.clone().requires_grad_() for w in start] for _ in range(2))
    settings = {"lr": 0.02, "adjust_lr_fn": adjust_lr_fn, "nesterov": nesterov}
    optimizers = [
        DDCMuon([{"params": ours, "role": "hidden"}], [], **settings),
        torch.optim.Muon(theirs, **settings),
    ]
    for _ in range(10):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, w in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.02 * (b - w).norm()


def test_without_gauges_ddcshampoo_is_the_dense_preconditioner_also_on_kernels():
    kernel = torch.randn(6, 2, 2, 2, dtype=torch.float64, requires_grad=True)
    expected, rule = kernel.detach().flatten(1).clone(), reference.Shampoo(refresh_every=10)
    optimizer = DDCShampoo([{"params": [kernel], "role": "hidden"}], [], lr=0.1, weight_decay=0.2)
    for _ in range(25):
        kernel.grad = torch.randn_like(kernel)
        optimizer.step()
        expected = (1 - 0.1 * 0.2) * expected - 0.1 * rule(kernel.grad.flatten(1))
    torch.testing.assert_close(kernel.detach().flatten(1), expected, rtol=0, atol=1e-10)


def test_flipped_eigenvectors_change_no_update(monkeypatch):
    model = transformer()
    flipped = copy.deepcopy(model)
    train(model, DDCAdam(model.parameters(), gauges_of(model), refresh_every=3), 10)
    eigh = torch.linalg.eigh

    def flipping(matrices):
        values, vectors = eigh(matrices)
        return values, vectors * torch.randn_like(values).sign()[..., None, :]

    monkeypatch.setattr(torch.linalg, "eigh", flipping)
    train(flipped, DDCAdam(flipped.parameters(), gauges_of(flipped), refresh_every=3), 10)
    assert_same(model, flipped)


@pytest.mark.parametrize("base", [DDCAdam, DDCShampoo])
@pytest.mark.parametrize("failing", [[torch.float32], [torch.float32, torch.float64]], ids=len)
def test_a_failing_eigh_is_retried_in_float64_or_skipped(monkeypatch, base, failing):
    model, eigh = transformer(torch.float32), torch.linalg.eigh
    healthy, before = copy.deepcopy(model), loss_of(model).item()
    train(healthy, base(param_groups(healthy), gauges_of(healthy), lr=1e-2), 12)

    def fragile(matrices):
        if matrices.dtype in failing:
            raise torch.linalg.LinAlgError("did not converge")
        return eigh(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", fragile)
    found = train(model, base(param_groups(model), gauges_of(model), lr=1e-2), 12)
    assert found < before - 0.2
    gap = (log_probabilities(model) - log_probabilities(healthy)).abs().max()
    assert (gap < 5e-3) == (len(failing) == 1)


@pytest.mark.parametrize("steps", [1, 5, 12])
@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16)])
def test_newton_schulz_is_its_polynomial_on_the_singular_values_even_at_low_rank(shape, steps):
    u, _, vh = torch.linalg.svd(torch.randn(3, *shape, dtype=torch.float64), full_matrices=False)
    values = torch.logspace(0, -3, 16, dtype=torch.float64) * (torch.arange(16) < 12)
    matrices, values = u * values @ vh, values / values.norm()
    for _ in range(steps):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(newton_schulz(matrices, steps), u * values @ vh, rtol=0, atol=1e-8)
    assert torch.linalg.matrix_norm(newton_schulz(matrices.float(), steps), 2).max() < 1.25
