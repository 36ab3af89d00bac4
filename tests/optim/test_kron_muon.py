"""DDCKronMuon's two rules, against dense float64 algebra. The contract suite covers the rest."""

import copy
from functools import partial

import pytest
import torch
from marks import quick_only
from twins import Operations, gauges_of, loss_of, train, transformer, twin_gap

from gaugelab.optim import DDCKronMuon, DDCMuon, GaugeError, param_groups


def polar(matrix):
    u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vh


def damped(factor):
    return factor / factor.diagonal().mean() + 1e-3 * torch.eye(len(factor), dtype=factor.dtype)


def dense_directions(grads, max_dim):
    """With `(L kron R)^-a` on the flattened matrix, and true inverses in the factors."""
    rows, columns = grads[0].shape
    held = [torch.eye(size, dtype=torch.float64) for size in (rows, columns)]
    momentum, factors = 0, [0, 0]
    full = [side for side in (0, 1) if len(held[side]) <= min(max_dim, 2 * rows, 2 * columns)]

    def advanced(side, g):
        gram = g.T @ held[0].inverse() @ g if side else g @ held[1].inverse() @ g.T
        return 0.9 * factors[side] + 0.1 * gram

    for step, g in enumerate(grads):
        if step < 4 or step % 10 == 0:
            held = [damped(advanced(s, g)) if s in full else held[s] for s in (0, 1)]
        for side in sorted((0, 1), key=lambda side: side not in full):
            factors[side] = advanced(side, g)
            if side not in full:
                held[side] = damped(factors[side].diag().diag())
        values, vectors = torch.linalg.eigh(torch.kron(*held))
        root, momentum = vectors * values**-0.2 @ vectors.T, 0.8 * momentum + 0.2 * g
        x = polar((root @ (0.2 * g + 0.8 * momentum).flatten()).view(g.shape))
        u = (root @ x.flatten()).view(g.shape)
        yield 0.2 * max(rows, columns) ** 0.5 * x.norm() * u / u.norm()


def stepped(start, grads, role, **settings):
    weight = start.clone().requires_grad_()
    optimizer = DDCKronMuon([{"params": [weight], "role": role}], [], **settings)
    for grad in grads:
        weight.grad = grad.clone()
        optimizer.step()
    return weight.detach(), optimizer.state[weight]


def correlated(count, shape):
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    left, right = (torch.randn(size, size, dtype=torch.float64) for size in (rows, columns))
    return (left @ torch.randn(count, rows, columns).double() @ right).view(count, *shape)


@pytest.mark.parametrize(
    ("shape", "max_dim"),
    [((7, 7), 99), ((10, 5), 99), ((6, 2, 2, 2), 99), ((4, 9), 99), ((9, 6), 8), ((9, 10), 8)],
)
def test_hidden_weights_follow_the_dense_formula(shape, max_dim):
    start, grads = torch.randn(shape, dtype=torch.float64), correlated(23, shape)
    found, state = stepped(start, grads, "hidden", lr=0.1, weight_decay=0.2, max_dim=max_dim)
    expected = start.flatten(1)
    for direction in dense_directions(grads.flatten(2), max_dim):
        expected = (1 - 0.1 * 0.2) * expected - 0.1 * direction
    torch.testing.assert_close(found.flatten(1), expected, rtol=0, atol=1e-9)
    assert all(len(value) <= max_dim for name, value in state.items() if "factor" in name)


@pytest.mark.parametrize("positions", quick_only(["learned"], ["learned", "rope"]))
@pytest.mark.parametrize("rotation", ["body_frame", "head_scalar"])
def test_twins_agree_where_a_head_lies_along_a_diagonal_factor(positions, rotation):
    build = partial(DDCKronMuon, lr=3e-3, max_dim=0, rotation=rotation)
    assert twin_gap(transformer(positions=positions), build) < 1e-9


@pytest.mark.parametrize("scale", [1.0, 1e-12])
@pytest.mark.parametrize("shape", [(20, 6), (1, 20, 6), (20, 3, 2, 1), (1, 1, 6)])
def test_embeddings_follow_the_polar_factor_of_torchs_adam_and_go_no_further(shape, scale):
    grads = scale * torch.randn(12, *shape, dtype=torch.float64)
    settings = {"lr": 0.5, "adam_lr_factor": 0.1, "weight_decay": 0.0}
    found, _ = stepped(torch.zeros_like(grads[0]), grads, "embedding", **settings)
    peer, expected = torch.zeros_like(found, requires_grad=True), 0
    adam = torch.optim.Adam([peer], lr=1.0, betas=(0.8, 0.95))
    for grad in grads:
        peer.grad, peer.data = grad, torch.zeros_like(peer)
        adam.step()
        x = polar(move := peer.detach().view(-1, 6))
        expected += 0.05 * x * min(0.2 * max(x.shape) ** 0.5, move.norm() / x.norm())
    torch.testing.assert_close(found.view(-1, 6), expected, rtol=1e-8, atol=0)


@pytest.mark.parametrize("role", ["hidden", "embedding"])
def test_the_rate_is_in_adamws_units(role):
    grads = correlated(1, (48, 96))
    found, _ = stepped(torch.zeros_like(grads[0]), grads, role, lr=1.0)
    assert found.square().mean().sqrt() == pytest.approx(0.2, rel=0.2)


def test_without_whitening_hidden_weights_follow_muon():
    start, grads = torch.randn(8, 12, dtype=torch.float64), correlated(12, (8, 12))
    found, _ = stepped(start, grads, "hidden", power=0.0)
    settings = {"lr": 3e-2, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"}
    muon = DDCMuon([{"params": [start.requires_grad_()], "role": "hidden"}], [], **settings)
    for start.grad in grads:
        muon.step()
    torch.testing.assert_close(found, start.detach(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_bfloat16_products_keep_the_direction(monkeypatch, scale):
    monkeypatch.setattr("gaugelab.optim.muon.has_bfloat16", lambda device: True)
    start, grads = torch.zeros(32, 64), scale * correlated(25, (32, 64))
    exact, _ = stepped(start.double(), grads, "hidden")
    for precision, low, high in (("auto", 1e-3, 0.1), ("float32", 0, 1e-3)):
        found, _ = stepped(start, grads.float(), "hidden", ns_precision=precision)
        assert low < (found - exact).norm() / exact.norm() < high


def test_after_the_first_steps_only_refreshes_decompose_or_read_a_value():
    model, waiting = transformer(torch.float32), []
    optimizer = DDCKronMuon(param_groups(model), gauges_of(model), max_grad_norm=1.0)
    for step in range(1, 14):
        loss_of(model).backward()
        with Operations() as seen:
            optimizer.step()
        waiting += [step] * bool({"_local_scalar_dense", "equal", "_linalg_eigh"} & {*seen.names})
    assert waiting == [1, 2, 3, 4, 11]


def test_a_failing_eigh_leaves_muons_step(monkeypatch):
    def failing(matrices):
        raise torch.linalg.LinAlgError("did not converge")

    model = transformer()
    peer, before = copy.deepcopy(model), loss_of(model).item()
    train(peer, DDCKronMuon(param_groups(peer), [], power=0.0), 5)
    monkeypatch.setattr(torch.linalg, "eigh", failing)
    assert train(model, DDCKronMuon(param_groups(model), []), 5) < before - 0.1
    torch.testing.assert_close([*model.parameters()], [*peer.parameters()], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "setting",
    [
        {"power": -1},
        {"factor_beta": 1},
        {"damping": 0},
        {"max_dim": -1},
        {"max_aspect": 0.5},
        {"ns_steps": 0},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(GaugeError, match=next(iter(setting))):
        DDCKronMuon(param_groups(transformer()), [], **setting)
