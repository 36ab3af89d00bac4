from types import SimpleNamespace

import pytest
import torch
from runs import fit

from gaugelab.callbacks import OrdinalGeometry
from gaugelab.cli import load_run
from gaugelab.datamodules import OrdinalPairs


@pytest.mark.parametrize(("items", "ends_only"), [(10, 0.71), (15, 0.64), (20, 0.60)])
def test_the_splits(items, ends_only):
    data = OrdinalPairs(items)
    near, labels, _ = data.split("train")
    assert torch.equal(data.ranks[near[:, 0]] - data.ranks[near[:, 1]], 2 * labels - 1)
    far, labels, interior = data.split("val")
    assert (len(near), len(near) + len(far)) == (2 * (items - 1), items * (items - 1))
    assert torch.equal(data.ranks[far[:, 0]] > data.ranks[far[:, 1]], labels.bool())
    # Knowing the two end items, and guessing the rest.
    assert 1 - interior.double().mean() / 2 == pytest.approx(ends_only, abs=0.006)


def test_the_order_is_hidden_by_the_runs_seed():
    first = OrdinalPairs().ranks
    torch.manual_seed(1)
    assert not torch.equal(OrdinalPairs().ranks, first)
    assert not torch.equal(first, first.sort().values)
    assert torch.equal(OrdinalPairs(split_seed=0).ranks, first)


def test_the_geometry_of_a_planted_line():
    data = OrdinalPairs(9)
    line = data.ranks.double() - 4
    bend = line.square() - line.square().mean()
    bend *= line.norm() / bend.norm() / 3

    class Line:
        device = "cpu"

        def token_embeddings(self):
            return torch.stack([-line, bend], 1) + 5

        def __call__(self, pairs):
            return line[pairs.flip(1)]

    found = OrdinalGeometry().measure(SimpleNamespace(datamodule=data), Line())
    assert found["ordinal/pc1_variance"] == pytest.approx(0.9)
    assert found["ordinal/rank_correlation"] == pytest.approx(1)
    assert found["ordinal/distance_effect"] == pytest.approx(1)


@pytest.mark.slow
def test_neighbours_teach_the_whole_order():
    sparse = ["--trainer.val_check_interval=50", "--trainer.log_every_n_steps=50", "--fisher=null"]
    found = fit("ordinal", *sparse, steps=500)
    assert found["val/interior_accuracy"] == 1
    assert found["ordinal/rank_correlation"] > 0.98
    assert found["val/peak_accuracy"] == max(load_run("run").curves["val/accuracy"].values())
