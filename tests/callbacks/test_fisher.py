"""The matrix-free Fisher against dense float64 matrices, and against curvlinops."""

import copy
import random

import pytest
import torch
from curvlinops import GGNLinearOperator
from torch import nn
from torch.func import functional_call, jacrev
from twins import TARGETS, TOKENS, gauges_of, train, transformer

from gaugelab.callbacks import fisher_density, fisher_spectrum
from gaugelab.callbacks.measures import operators
from gaugelab.callbacks.measures.lanczos import lanczos
from gaugelab.callbacks.measures.onednn import fast_products
from gaugelab.callbacks.measures.row_spaces import in_row_spaces
from gaugelab.lightning_modules.networks import Transformer, TransformerConfig


def dense_eigenvalues(model, inputs, likelihood="categorical"):
    """From the explicit Jacobian and each sample's explicit Hessian."""
    model = copy.deepcopy(model).double().eval()
    parts = jacrev(lambda w: functional_call(model, w, inputs))(dict(model.named_parameters()))
    outputs = model(inputs).detach().flatten(0, -2)
    jacobian = torch.cat([part.reshape(*outputs.shape, -1) for part in parts.values()], 2)
    p = outputs.softmax(1)
    hessian = torch.diag_embed(p) - p[:, :, None] * p[:, None]
    if likelihood == "gaussian":
        hessian = torch.diag_embed(torch.ones_like(p))
    fisher = torch.einsum("nap,nab,nbq->pq", jacobian, hessian, jacobian) / len(p)
    return torch.linalg.eigvalsh(fisher).flip(0).detach()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
@pytest.mark.parametrize("steps", [0, 150], ids=["untrained", "memorised"])
def test_a_transformer_matches_its_dense_matrix(dtype, tolerance, steps):
    model = transformer(dtype, width=8, depth=2)
    train(model, torch.optim.AdamW(model.parameters(), 2e-2), steps)
    found = fisher_spectrum(model, TOKENS[:32], tolerance=tolerance, trace_samples=64)
    model.tuned = False
    expected = dense_eigenvalues(model, TOKENS[:32])
    torch.testing.assert_close(found.eigenvalues, expected[:10], rtol=tolerance, atol=0)
    assert abs(found.trace - expected.sum()) < 4 * found.trace_error + tolerance * found.trace
    assert found.trace_error < 0.02 * found.trace


def test_every_position_of_a_sequence_counts():
    model = Transformer(11, 4, 11, TransformerConfig(width=4, heads=1, tuned=False), "all").double()
    found = fisher_spectrum(model, TOKENS[:8], top_k=3, tolerance=1e-9)
    torch.testing.assert_close(found.eigenvalues, dense_eigenvalues(model, TOKENS[:8])[:3])


def test_gaussian_outputs():
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 2)).double()
    x = torch.randn(20, 3).double()
    found = fisher_spectrum(model, x, top_k=5, likelihood="gaussian", tolerance=1e-9)
    torch.testing.assert_close(found.eigenvalues, dense_eigenvalues(model, x, "gaussian")[:5])


def test_curvlinops_agrees():
    model = transformer(width=8, depth=1, tuned=False)
    parameters = list(model.parameters())
    ggn = GGNLinearOperator(model, nn.CrossEntropyLoss(), parameters, [(TOKENS, TARGETS)])
    dense = ggn @ torch.eye(ggn.shape[0], dtype=torch.float64)
    found = fisher_spectrum(model, TOKENS, tolerance=1e-9)
    torch.testing.assert_close(found.eigenvalues, torch.linalg.eigvalsh(dense).flip(0)[:10])


def test_only_the_canonical_spectrum_is_the_same_all_over_an_orbit():
    model = transformer()
    gauges = gauges_of(model)

    def spectra():
        return [
            fisher_spectrum(model, TOKENS, top_k=3, gauges=g, tolerance=1e-9) for g in ((), gauges)
        ]

    raw, canonical = spectra()
    for gauge in gauges:
        gauge.randomize_()
    moved_raw, moved_canonical = spectra()
    assert moved_raw.trace > 1.5 * raw.trace
    torch.testing.assert_close(moved_canonical.eigenvalues, canonical.eigenvalues)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lanczos_with_repeats_and_too_low_a_rank(dtype):
    diagonal = torch.tensor([5.0, 5, 5, 2, 1] + [0] * 40, dtype=dtype)
    found = lanczos(lambda v: diagonal * v, diagonal, 7, 1e-6, 100)
    torch.testing.assert_close(found.eigenvalues, diagonal[:7].double(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("outputs", "top_k"), [(2, 2), (4, 3), (4, 10), (7, 9)])
def test_a_repeated_eigenvalue_is_listed_as_often_as_it_occurs(outputs, top_k, dtype):
    """A linear Gaussian model's Fisher is its inputs' second moment, once for each output."""
    model, x = nn.Linear(50, outputs, bias=False).to(dtype), torch.randn(200, 50, dtype=dtype)
    moment = torch.linalg.eigvalsh(x.double().T @ x.double() / 200).flip(0)
    expected = moment.repeat_interleave(outputs)[:top_k]
    found = fisher_spectrum(model, x, top_k=top_k, likelihood="gaussian")
    assert ((found.eigenvalues - expected).abs() <= found.residuals).all()
    assert (found.residuals <= 1.05e-3 * expected).all()
    assert abs(found.trace - outputs * moment.sum()) < 4 * found.trace_error


@pytest.mark.parametrize("seed", range(24))
def test_the_residual_bounds_the_error_at_each_rank(seed):
    """Repeats and clusters, at loose and tight tolerances, with and without room for the basis."""
    rng = random.Random(seed)
    k, tolerance = rng.randint(1, 8), rng.choice([1e-1, 1e-2, 1e-3, 1e-6])
    levels = torch.rand(120, dtype=torch.float64) ** rng.choice([1, 4, 30])
    diagonal = levels.repeat_interleave(torch.randint(1, 5, (120,)))
    diagonal *= 1 + rng.choice([0, 1e-7, 1e-4, 1e-2]) * torch.rand(len(diagonal))
    room = rng.choice([10 + 3 * k, 100 + 10 * k])
    found = lanczos(lambda v: diagonal * v, diagonal, k, tolerance, room, seed)
    expected = diagonal.topk(k).values
    assert ((found.eigenvalues - expected).abs() <= found.residuals).all()
    assert (found.residuals <= tolerance * expected + 1e-13).all()
    basis = torch.cat(found.basis)
    assert len(basis) <= room
    torch.testing.assert_close(basis @ basis.T, torch.eye(len(basis), dtype=torch.float64))
    assert found.trace == pytest.approx(float((basis.square() * diagonal).sum()))


def test_the_bound_covers_the_round_off_of_sixteen_bits():
    model, x = nn.Linear(30, 1, bias=False).bfloat16(), torch.randn(60, 30).bfloat16()
    expected = torch.linalg.eigvalsh(x.double().T @ x.double() / 60).flip(0)[:5]
    found = fisher_spectrum(model, x, top_k=5, tolerance=1e-6, likelihood="gaussian")
    assert ((found.eigenvalues - expected).abs() <= found.residuals).all()
    assert (found.residuals < 0.02 * expected).all()


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_a_multiple_of_the_identity(value):
    found = lanczos(lambda v: value * v, torch.zeros(30), 4, 1e-3, 100)
    assert found.eigenvalues.tolist() == pytest.approx([value] * 4)
    assert found.residuals.max() <= 1e-3 * value


def test_nothing_is_disturbed_even_in_inference_mode():
    model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 4))
    x = torch.randn(10, 3)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    expected = fisher_spectrum(model, x)
    with torch.inference_mode():
        assert fisher_spectrum(torch.compile(model), x.clone()).trace == expected.trace
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


class Decoder(nn.Module):
    """Wide for its probe, with a tied table, a layer used twice and a transposed weight."""

    def __init__(self, tied):
        super().__init__()
        self.table, self.once = nn.Embedding(30, 14), nn.Linear(14, 14)
        self.twice, self.head = nn.Linear(14, 14), nn.Linear(14, 30, bias=False)
        self.transposed = nn.Parameter(torch.randn(14, 14) / 4)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.twice(self.once(self.twice(self.table(tokens)).tanh()).cumsum(1))
        x = torch.addmm(x[0, 0] * 0, x.flatten(0, 1), self.transposed).view_as(x)
        return self.head(x)


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("tied", [False, True])
def test_the_outputs_side_has_the_dense_spectrum(tied, chunk_size, likelihood, monkeypatch):
    model, tokens = Decoder(tied).double(), torch.tensor([[3, 7, 3], [7, 1, 20]])
    monkeypatch.setattr(operators.Fisher, "times", None)  # the weights' side is not used
    options = {"likelihood": likelihood, "chunk_size": chunk_size, "trace_samples": 64}
    found = fisher_spectrum(model, tokens, top_k=5, tolerance=1e-9, **options)
    expected = dense_eigenvalues(model, tokens, likelihood)
    torch.testing.assert_close(found.eigenvalues, expected[:5], rtol=1e-8, atol=0)
    assert abs(found.trace - expected.sum()) < 4 * found.trace_error + 1e-9 * found.trace


def test_a_few_rows_need_no_gradient_of_a_wide_matrix():
    model, tokens = Decoder(tied=False), torch.tensor([[3, 7, 3], [7, 1, 20]])
    _, leaves = in_row_spaces(lambda: model(tokens), model.parameters())
    shapes = {n: tuple(x.shape) for (n, _), x in zip(model.named_parameters(), leaves, strict=True)}
    assert shapes["table.weight"] == (4, 14)
    assert shapes["once.weight"] == shapes["transposed"] == (6, 14)
    assert (shapes["head.weight"], shapes["twice.weight"]) == ((6, 30), (14, 14))


def test_a_padding_row_has_no_gradient_on_the_outputs_side_either():
    model, tokens = Decoder(tied=False).double(), torch.tensor([[3, 7, 3], [7, 1, 20]])
    model.table.padding_idx = 7
    found = fisher_spectrum(model, tokens, top_k=3, tolerance=1e-9)
    torch.testing.assert_close(found.eigenvalues, dense_eigenvalues(model, tokens)[:3])


@pytest.mark.parametrize("left", ["plain", "transposed", "strided", "expanded"])
@pytest.mark.parametrize("right", ["plain", "transposed", "strided", "expanded"])
def test_onednn_multiplies_matrices_in_any_layout(left, right):
    def matrix(layout, rows, columns):
        return {
            "plain": torch.randn(rows, columns),
            "transposed": torch.randn(columns, rows).T,
            "strided": torch.randn(2 * rows, 3 * columns)[::2, 1::3],
            "expanded": torch.randn(1, columns).expand(rows, -1),
        }[layout]

    a, b = matrix(left, 300, 250), matrix(right, 250, 200)
    with fast_products(a, 10**9):
        found = a @ b
    torch.testing.assert_close(found, (a.double() @ b.double()).float(), rtol=0, atol=1e-3)


def test_beyond_the_number_of_outputs_the_eigenvalues_are_zero():
    model, x = nn.Linear(40, 1, bias=False).double(), torch.randn(3, 40).double()
    found = fisher_spectrum(model, x, top_k=5, likelihood="gaussian", tolerance=1e-9)
    torch.testing.assert_close(found.eigenvalues, dense_eigenvalues(model, x, "gaussian")[:5])
    values, shares = fisher_density(model, x, likelihood="gaussian")
    assert (shares.sum(), shares[values > 1e-9].sum()) == pytest.approx((1, 3 / 40))


def test_large_products_through_onednn_match_float64():
    model = nn.Sequential(nn.Linear(96, 400), nn.Tanh(), nn.Linear(400, 100))
    x = torch.randn(1500, 96)
    found = fisher_spectrum(model, x, top_k=1, tolerance=1e-5)
    expected = fisher_spectrum(model.double(), x.double(), top_k=1, tolerance=1e-5)
    torch.testing.assert_close(found.eigenvalues, expected.eigenvalues, rtol=1e-4, atol=0)
    assert found.trace == pytest.approx(expected.trace, rel=1e-4)
