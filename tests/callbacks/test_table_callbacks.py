"""The callbacks that read a whole table, on its splits and in their figures."""

import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from test_layers import QUIET

from gaugelab.callbacks import RowAblation, SpectralSparsity
from gaugelab.callbacks.protocols import chunks
from gaugelab.datamodules import ModularTable
from gaugelab.lightning_modules import Grokking
from gaugelab.lightning_modules.networks import TransformerConfig


def measured(callback, data, module):
    trainer = Trainer(callbacks=[callback], **QUIET)
    trainer.validate(module, datamodule=data, verbose=False)
    return trainer, {tag: float(value) for tag, value in trainer.callback_metrics.items()}


def clock():
    torch.manual_seed(0)
    return Grokking(14, 3, 13, TransformerConfig(width=8))


class TwoSplits(LightningDataModule):
    """A user's table, which either knows no test split or answers with `val` for it."""

    modulus, group = 13, "multiplicative"

    def __init__(self, splits):
        super().__init__()
        self.table, self.splits = ModularTable(13), splits

    def size(self, split):
        return self.table.size(self.splits[split])

    def batch(self, split, indices):
        return self.table.batch(self.splits[split], indices)

    def val_dataloader(self):
        return self.table.val_dataloader()


def test_the_circuit_is_measured_on_every_pair_once():
    def restricted_loss(data):
        return measured(SpectralSparsity([1, 2]), data, clock())[1]["spectrum/restricted_loss"]

    expected, splits = restricted_loss(ModularTable(13)), {"train": "train", "val": "val"}
    for data in (
        ModularTable(13, test_fraction=0.8),
        TwoSplits(splits),
        TwoSplits(splits | {"test": "val"}),
    ):
        assert restricted_loss(data) == pytest.approx(expected, rel=1e-6)


def test_the_neurons_maps_show_their_activations_in_both_orders():
    module, callback = Grokking(102, 3, 101, TransformerConfig(width=8)), SpectralSparsity()
    trainer, _ = measured(callback, ModularTable(101), module)
    with torch.no_grad():
        axes = dict(callback.figures(trainer, module))["neurons"].axes
    neuron = int(axes[0].get_title().split()[1].rstrip(":"))
    powers = [pow(2, exponent, 101) for exponent in range(40)]
    for axis, residues in ((axes[0], range(1, 41)), (axes[len(axes) // 2], powers)):
        tokens = torch.tensor([[a, b, 101] for a in residues for b in residues])
        expected = module.logits_and_neurons(tokens)[1][:, neuron].view(40, 40)
        torch.testing.assert_close(torch.tensor(axis.images[0].get_array().data), expected.detach())


def test_without_a_test_split_there_is_no_accuracy_beyond_the_range():
    class Rowed(Grokking):
        row_names, factor_rows = ("a", "b", "="), (True, True, False)

        def rows(self, tokens):
            return tokens[..., None]

        def classify_rows(self, rows):
            return self(rows[..., 0])

    assert not [*chunks(ModularTable(13), torch.device("cpu"), ["test"])]
    module = Rowed(14, 3, 13, TransformerConfig(width=8))
    for fraction in (0, 0.5):
        values = measured(RowAblation(), ModularTable(13, test_fraction=fraction), module)[1]
        assert "ablation/factor_drop" in values
        assert ("ablation/beyond_range_accuracy" in values) == bool(fraction)


@pytest.mark.parametrize(
    ("group", "marked"), [("additive", ["key: $k$ = 3"]), ("multiplicative", []), (None, [])]
)
def test_a_key_frequency_is_marked_only_in_the_tasks_own_basis(group, marked):
    module, data, callback = clock(), ModularTable(13, "add"), SpectralSparsity()
    data.group = group
    module.network.embedding.weight.data[:, 0] = 99 * (6 * torch.pi * torch.arange(14) / 13).cos()
    trainer, _ = measured(callback, data, module)
    with torch.no_grad():
        name, figure = next(callback.figures(trainer, module))
    assert name == "spectrum"
    assert [text.get_text() for text in figure.axes[0].texts] == marked
