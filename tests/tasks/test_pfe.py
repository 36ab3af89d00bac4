import math
from fractions import Fraction

import pytest
import torch
from runs import fit

from gaugelab.callbacks.measures.ablation import ablation_counts
from gaugelab.cli import load_run
from gaugelab.datamodules import IntegerSums
from gaugelab.lightning_modules.networks import EquivariantLinear, PrimeFourierEmbedding


def test_the_embedding_is_exact_up_to_the_largest_int64():
    integers = [0, 1, -7, 2**24 + 1, 2**53 + 1, 2**63 - 1, *torch.randint(2**62, (20,)).tolist()]
    found = PrimeFourierEmbedding([3, 59], depth=6).double()(torch.tensor(integers))
    turns = [float(Fraction(a, p**d) % 1) for a in integers for p in (3, 59) for d in range(1, 7)]
    expected = [f(2 * math.pi * turn) for turn in turns for f in (math.cos, math.sin)]
    assert found.shape == (len(integers), 2, 12)
    assert found.flatten().tolist() == pytest.approx(expected, abs=1e-14)


def test_the_blocks_are_all_the_maps_that_commute_with_translation():
    embedding = PrimeFourierEmbedding([3, 5, 7], depth=2).double()
    features = embedding(torch.arange(2001)).flatten(1)
    shift = torch.linalg.lstsq(features[:-1], features[1:]).solution.T.contiguous()  # a to a + 1
    eye = torch.eye(12, dtype=torch.float64)
    _, values, vectors = torch.linalg.svd(
        torch.kron(shift, eye) - torch.kron(eye, shift.T.contiguous())
    )
    commutant = vectors[values < 1e-9]
    assert len(commutant) == 2 * 6
    blocks = torch.block_diag(*[torch.ones(2, 2)] * 6).flatten()
    assert commutant[:, blocks == 0].abs().max() < 1e-9

    layer, maps = EquivariantLinear(embedding).double(), []
    for weight in torch.eye(12, dtype=torch.float64):
        layer.weight.data = weight.view(3, 2, 2)
        maps.append(layer(eye.view(12, 3, 4)).flatten(1).T.flatten().detach())
    maps = torch.stack(maps)
    assert torch.linalg.matrix_rank(maps) == 12
    torch.testing.assert_close(maps @ commutant.T @ commutant, maps)


@pytest.mark.parametrize(("bound", "count"), [(30, 900), (1000, 5000)])
def test_no_pair_is_on_both_sides_and_the_test_split_lies_beyond(bound, count):
    data = IntegerSums(21, bound, pairs=5000)
    near = torch.cat([data.split("train")[0], data.split("val")[0]])
    assert len(near.unique(dim=0)) == count
    far, answers = data.split("test")
    assert near.max() < bound <= far.min()
    assert answers.tolist() == [(a + b) % 21 for a, b in far.tolist()]


def test_ablation_of_a_classifier_that_reads_one_row_and_needs_another_to_be_non_zero():
    targets = torch.arange(10) % 2
    rows = torch.ones(10, 3, 2)
    rows[:, 1] = torch.eye(2)[targets]
    counts = ablation_counts(lambda rows: rows[:, 1] * rows[:, 2], rows, targets)
    assert counts.tolist() == [[10, 10, 10], [10, 5, 5], [10, 0, 10]]


def test_gates_leave_only_the_factors():
    options = ["--data.modulus=15", "--data.pairs=5000", "--data.batch_size=128", "--fisher=null"]
    sparse = ["--trainer.val_check_interval=1000", "--trainer.log_every_n_steps=100"]
    found = fit("pfe", *options, *sparse, steps=800)
    assert found["val/accuracy"] == found["ablation/beyond_range_accuracy"] == 1
    assert found["ablation/row_drop/3"] == pytest.approx(2 / 3, abs=0.1)
    assert found["ablation/row_drop/5"] == pytest.approx(4 / 5, abs=0.1)
    assert found["ablation/other_drop"] == found["ablation/other_drop_swap"] == 0


@pytest.mark.parametrize("embedding", ["shuffled", "learned", "base10"])
def test_controls_train_and_reload(embedding):
    found = fit("pfe", f"--model.embedding={embedding}")
    run = load_run("run")
    assert run.model.score(run.data.split("val"))["loss"].mean().item() == pytest.approx(
        found["val/loss"]
    )


def test_the_embedding_plugs_into_the_transformer():
    found = fit("clock", "--data.operation=add", "--model.fourier_primes=[13]")
    assert load_run("run").model.network.embedding[2].weight.shape == (16, 6)
    assert found["spectrum/gini_additive"] > 2 * found["spectrum/gini_multiplicative"]
