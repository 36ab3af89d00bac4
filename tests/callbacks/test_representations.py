"""Representations computed from a table, against what is known of each group."""

import logging
import math

import pytest
import torch
from runs import fit
from sympy.combinatorics import Permutation, PermutationGroup
from sympy.combinatorics.named_groups import AlternatingGroup, DihedralGroup, SymmetricGroup
from test_table_callbacks import measured

from gaugelab.callbacks import FiniteGroup, MeasurementError, SpectralSparsity
from gaugelab.callbacks.measures.cycles import Cycles
from gaugelab.callbacks.measures.spectral import amplitudes, gini, key_frequencies
from gaugelab.cli import load_run
from gaugelab.datamodules import ModularTable
from gaugelab.datamodules.operations import OPERATIONS
from gaugelab.lightning_modules import Grokking
from gaugelab.lightning_modules.networks import TransformerConfig

QUATERNIONS = PermutationGroup(
    Permutation(0, 1, 2, 3)(4, 5, 6, 7), Permutation(0, 4, 2, 6)(1, 7, 3, 5)
)
FROBENIUS_21 = PermutationGroup(Permutation(0, 1, 2, 3, 4, 5, 6), Permutation(1, 2, 4)(3, 6, 5))
# By cycle type: 1, 2, 2^2, 3, 3 2, 4 and 5.
S5_CHARACTERS = [
    [1, 1, 1, 1, 1, 1, 1],
    [1, -1, 1, 1, -1, -1, 1],
    [4, 2, 0, 1, -1, 0, -1],
    [4, -2, 0, 1, 1, 0, -1],
    [5, 1, 1, -1, 1, -1, 0],
    [5, -1, 1, -1, -1, 1, 0],
    [6, 0, -2, 0, 0, 0, 1],
]


def table_of(group):
    """Its elements in a random order, so that the identity is not the first."""
    elements = list(group.generate())
    elements = [elements[i] for i in torch.randperm(len(elements))]
    index = {element: i for i, element in enumerate(elements)}
    return torch.tensor([[index[a * b] for b in elements] for a in elements])


def shipped(name, order):
    a, b = torch.cartesian_prod(torch.arange(order), torch.arange(order)).T
    return OPERATIONS[name].answer(a, b, order).view(order, order) % order


@pytest.mark.parametrize(
    ("group", "sides", "sizes"),
    [
        (SymmetricGroup(2), [1, 1], [1]),
        (SymmetricGroup(4), [1, 1, 2, 3, 3], [1, 4, 9, 9]),
        (AlternatingGroup(4), [1, 1, 1, 3], [2, 9]),
        (AlternatingGroup(5), [1, 3, 3, 4, 5], [9, 9, 16, 25]),
        (DihedralGroup(6), [1, 1, 1, 1, 2, 2], [1, 1, 1, 4, 4]),
        (QUATERNIONS, [1, 1, 1, 1, 2], [1, 1, 1, 4]),
        (FROBENIUS_21, [1, 1, 1, 3, 3], [2, 18]),
    ],
)
def test_they_are_representations_and_satisfy_schurs_relations(group, sides, sizes):
    table = table_of(group)
    found, order = FiniteGroup.from_table(table), len(table)
    assert ([irrep.shape[1] for irrep in found.irreps], found.sizes.tolist()) == (sides, sizes)
    assert torch.allclose(found.irreps[0].real, torch.ones((), dtype=torch.float64))
    for irrep in found.irreps:
        torch.testing.assert_close(irrep[:, None] @ irrep, irrep[table], rtol=0, atol=1e-10)
    entries = torch.cat([irrep.flatten(1) for irrep in found.irreps], 1)
    norms = torch.tensor([order / d for d in sides for _ in range(d * d)], dtype=entries.dtype)
    torch.testing.assert_close(entries.mH @ entries, norms.diag(), rtol=0, atol=1e-9)

    signal = torch.randn(order, 3, dtype=torch.float64)
    centred, parts = (
        signal - signal.mean(0),
        [found.keep(signal, k[None]) for k in found.frequencies],
    )
    torch.testing.assert_close(sum(parts), centred)
    torch.testing.assert_close(found.energies(signal), torch.stack(parts).square().sum(1))


def test_the_character_table_of_s5():
    cycles = [[], [[0, 1]], [[0, 1], [2, 3]], [[0, 1, 2]], [[0, 1, 2], [3, 4]]]
    cycles += [[[0, 1, 2, 3]], [[0, 1, 2, 3, 4]]]
    ranks = [Permutation(cycle, size=5).rank() for cycle in cycles]
    found = FiniteGroup.from_table(shipped("s5", 120)).characters[:, ranks]
    torch.testing.assert_close(found, torch.tensor(S5_CHARACTERS).to(found), rtol=0, atol=1e-9)


def test_the_characters_of_a_dihedral_group():
    found = FiniteGroup.from_table(shipped("dihedral", 22)).characters
    turns = torch.arange(1, 6)[:, None] * torch.arange(11, dtype=torch.float64) / 11
    planar = torch.cat([2 * (2 * math.pi * turns).cos(), torch.zeros(5, 11)], 1)
    sign = torch.tensor([[1.0] * 22, [1] * 11 + [-1] * 11])
    torch.testing.assert_close(found, torch.cat([sign, planar]).to(found), rtol=0, atol=1e-9)


def test_a_cyclic_group_has_the_discrete_fourier_transforms_energies():
    signal = torch.randn(12, 3)
    found = FiniteGroup.from_table(shipped("add", 12)).energies(signal)
    torch.testing.assert_close(found, Cycles.additive(12).energies(signal))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ([[0, 1], [1, 2]], r"1 \* 1 is not one of its elements"),
        (shipped("sub", 5), "no element is an identity"),
        (shipped("mul", 5), "0 has no inverse"),
        (
            [[0, 1, 2, 3, 4], [1, 0, 3, 4, 2], [2, 4, 0, 1, 3], [3, 2, 4, 0, 1], [4, 3, 1, 2, 0]],
            r"\(1 \* 1\) \* 2 differs from 1 \* \(1 \* 2\)",
        ),
        ([[0, 1]], "not square"),
        (torch.zeros(2049, 2049), "the limit is 2,048"),
    ],
)
def test_a_table_that_is_no_group_gets_the_reason(table, cause):
    with pytest.raises(MeasurementError, match=cause):
        FiniteGroup.from_table(table)


def test_half_of_the_frequencies_can_be_key():
    group = FiniteGroup.from_table(shipped("s5", 120))
    noise, keys = torch.randn(120, 64), torch.tensor([2, 4, 6])
    spectrum = amplitudes(20 * group.keep(noise, keys) + noise, group)
    assert torch.equal(key_frequencies(spectrum, group), keys)
    assert gini(amplitudes(noise, group)) < 0.05


def test_the_callback_finds_a_group_that_the_table_does_not_name(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    module = Grokking(14, 3, 13, TransformerConfig(width=8))
    named, unnamed = ModularTable(13, "add"), ModularTable(13, "add")
    unnamed.group = None
    expected = measured(SpectralSparsity([2, 5]), named, module)[1]
    found = measured(SpectralSparsity([3, 9]), unnamed, module)[1]  # conjugates are numbered too
    assert found["spectrum/gini_group"] == pytest.approx(expected["spectrum/gini_additive"])
    for tag in ("spectrum/restricted_loss", "spectrum/excluded_loss"):
        assert found[tag] == pytest.approx(expected[tag])
    with caplog.at_level(logging.INFO):
        measured(SpectralSparsity(), ModularTable(13, "mul_from_zero"), module)
    assert "not a group: it has no entry for 0 * 0" in caplog.text


@pytest.mark.slow
def test_a_grokked_s5_run_is_sparse_and_a_shuffled_control_is_not():
    options = ["--data.operation=s5", "--data.train_fraction=0.7", "--data.batch_size=512"]
    options += ["--model.transformer.width=128", "--fisher=null", "--drift=null"]
    options += ["--trainer.val_check_interval=500", "--trainer.log_every_n_steps=100"]
    options += ["--model.optimizer.weight_decay=0.5"]  # at 2, round-off decides whether it stalls
    found = fit("clock-long", *options, "--spectrum.per_decade=1", steps=1500)
    assert found["val/accuracy"] > 0.95
    assert found["spectrum/gini_group"] > 0.3
    assert found["spectrum/restricted_loss"] < 0.5 < 3 < found["spectrum/excluded_loss"]
    group = FiniteGroup.from_table(shipped("s5", 120))
    control = amplitudes(load_run("run").model.token_embeddings()[torch.randperm(120)], group)
    assert gini(control) < 0.15
    assert len(key_frequencies(control, group)) == 0
