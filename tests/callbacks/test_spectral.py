"""The spectral measures on planted sinusoids, and against full two-dimensional transforms."""

import math

import pytest
import torch
import torch.nn.functional as F
from sympy import discrete_log, totient

from gaugelab.callbacks.measures.cycles import Cycles
from gaugelab.callbacks.measures.spectral import (
    KeyLogits,
    NeuronTuning,
    amplitudes,
    gini,
    key_frequencies,
    participation_ratio,
)

P, N = 113, 112
LOG = torch.tensor([0, *(discrete_log(P, a, 3) for a in range(1, P))], dtype=torch.float64)
A, B = torch.cartesian_prod(torch.arange(1, P), torch.arange(1, P)).T
UNITS = Cycles.multiplicative(P)


def phase(k, tokens):
    return 2 * math.pi * k * LOG[tokens] / N


def test_planted_frequencies_are_found_in_the_multiplicative_basis_alone():
    keys, tokens = [2, 8, 47, 53], torch.arange(P)
    embedding = (
        torch.stack([f(phase(k, tokens)) for k in keys for f in (torch.cos, torch.sin)], 1) + 7
    )
    embedding[0] = 1000  # not a unit, and never trained
    spectrum = amplitudes(embedding, UNITS)
    expected = torch.zeros(56, dtype=torch.float64).index_fill(0, torch.tensor(keys) - 1, N**0.5)
    torch.testing.assert_close(spectrum, expected)
    assert gini(spectrum) == pytest.approx(1 - 4 / 56)
    assert participation_ratio(spectrum) == pytest.approx(4)
    assert key_frequencies(spectrum + 0.01, UNITS).tolist() == keys

    additive = amplitudes(embedding, Cycles.additive(P), used=tokens[1:])  # Gauss sums are flat
    assert gini(additive) == pytest.approx(0, abs=1e-9)
    assert participation_ratio(additive) == pytest.approx(56)


def test_gini_is_of_amplitudes_and_the_last_frequency_has_no_sine():
    tokens = torch.arange(P)
    embedding = torch.stack([phase(56, tokens).cos(), 3 * 2**0.5 * phase(5, tokens).sin()], 1)
    spectrum = amplitudes(embedding, UNITS) / N**0.5
    assert spectrum[[55, 4]].tolist() == pytest.approx([1, 3])
    assert gini(spectrum) == pytest.approx((53 * 1 + 55 * 3) / (56 * 4))


def tuning(group, a, b, activations):
    measure = NeuronTuning(group)
    for chunk in torch.randperm(len(a)).chunk(3):
        measure.add(a[chunk], b[chunk], activations[chunk])
    return measure.result()


def test_tuning_of_planted_neurons():
    neurons = [
        5 + phase(7, A).cos() * phase(7, B).sin() + phase(7, A).sin(),
        3 * (phase(9, A) + phase(9, B)).cos() + phase(20, B).cos(),
        phase(3, A).cos() * phase(4, B).cos(),  # two frequencies, so neither's
        phase(56, A).cos() * phase(56, B).cos(),
        torch.full((len(A),), 0.3),
    ]
    frequencies, shares = tuning(UNITS, A, B, torch.stack(neurons, 1))
    assert shares.tolist() == pytest.approx([1, 0.9, 0, 1, 0], abs=1e-9)
    assert frequencies[[0, 1, 3]].tolist() == [7, 9, 56]


@pytest.mark.parametrize("order", [6, 7])
def test_tuning_equals_the_two_dimensional_transform(order):
    grid = torch.randn(order, order, 5, dtype=torch.float64).relu()
    energy = torch.fft.fft2(grid - grid.mean((0, 1)), dim=(0, 1)).abs().square()
    shares = []
    for k in range(1, order // 2 + 1):
        own = sorted({0, k, order - k})
        shares.append(energy[own][:, own].sum((0, 1)) / energy.sum((0, 1)))
    a, b = torch.cartesian_prod(torch.arange(order), torch.arange(order)).T
    found = tuning(Cycles.additive(order), a, b, grid.flatten(0, 1))[1]
    torch.testing.assert_close(found, torch.stack(shares).amax(0))


def test_restricted_and_excluded_loss_split_planted_logits():
    classes, answers = torch.arange(P), A * B % P

    def clock(k):
        return 4 * (phase(k, A)[:, None] + phase(k, B)[:, None] - phase(k, classes)).cos()

    constant = torch.randn(P, dtype=torch.float64)
    rest = clock(30) + (phase(2, A) - phase(2, B)).cos()[:, None] * torch.randn(P)
    logits = constant + clock(2) + clock(9) + rest
    measure = KeyLogits(UNITS, torch.tensor([2, 9]))
    for chunk in torch.arange(len(A)).chunk(3):
        measure.add(logits[chunk], answers[chunk])
    assert measure.restricted_loss() == pytest.approx(
        float(F.cross_entropy(logits - rest, answers))
    )
    expected = F.cross_entropy(constant + rest, answers, reduction="none")
    torch.testing.assert_close(measure.excluded_losses(logits, answers), expected)


@pytest.mark.parametrize("modulus", [2, 3, 4, 8, 9, 15, 16, 24, 50, 64, 105, 113, 360])
def test_the_unit_group_is_a_product_of_cycles(modulus):
    group = Cycles.multiplicative(modulus)
    tokens = group.tokens.flatten()
    assert sorted(tokens.tolist()) == [a for a in range(1, modulus) if math.gcd(a, modulus) == 1]
    a, b = torch.cartesian_prod(*[torch.arange(int(totient(modulus)))] * 2).T
    assert torch.equal(tokens[group.combine(a, b)], tokens[a] * tokens[b] % modulus)
    signal = torch.randn(len(group), 3, dtype=torch.float64)
    torch.testing.assert_close(
        group.energies(signal).sum(0), (signal - signal.mean(0)).square().sum(0)
    )


def test_a_dirichlet_character_of_a_composite_is_one_frequency():
    from sympy import jacobi_symbol

    embedding = torch.tensor([[float(jacobi_symbol(a, 105))] for a in range(105)])
    assert participation_ratio(amplitudes(embedding, Cycles.multiplicative(105))) == pytest.approx(
        1
    )
