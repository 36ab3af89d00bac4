"""The callbacks on a LightningModule and a DataLoader that know nothing of gaugelab."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gaugelab.callbacks import FisherSpectrum, GaugeDrift, MeasurementError, SpectralSparsity
from gaugelab.cli.runs.events import read_curves


class Stranger(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)
        )

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def run(callbacks, tmp_path, **options):
    torch.manual_seed(1)
    module = Stranger()
    loader = DataLoader(
        TensorDataset(torch.randn(50, 5), torch.randint(3, (50,))), 10, shuffle=True
    )
    logger = TensorBoardLogger(tmp_path, "", "", default_hp_metric=False)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(callbacks=callbacks, logger=logger, accelerator="cpu", **quiet | options)
    trainer.fit(module, loader)
    return module, loader


def test_both_schedules_on_one_step_axis_and_no_weight_changed(tmp_path):
    options = {"max_epochs": 7, "accumulate_grad_batches": 2}  # three steps an epoch
    watched, _ = run([GaugeDrift(per_decade=3), FisherSpectrum(every=8)], tmp_path, **options)
    curves = read_curves(tmp_path)
    assert list(curves["fisher/lambda_max"]) == [0, 8, 16, 21]
    assert list(curves["gauge/norm_scale/drift"]) == [0, 1, 2, 5, 10, 21]
    assert list(curves["gauge/logit_shift/leak"]) == [1, 2, 5, 10]
    assert curves["gauge/norm_scale/drift"][21] > 0.01
    unwatched, _ = run([], tmp_path / "off", **options)
    torch.testing.assert_close(watched.state_dict(), unwatched.state_dict(), rtol=0, atol=0)


def test_a_probe_works_in_validate(tmp_path):
    module, loader = run([], tmp_path, max_steps=1)
    trainer = Trainer(callbacks=[FisherSpectrum(canonical=True), GaugeDrift()], logger=False)
    trainer.validate(module, loader, verbose=False)
    assert trainer.callback_metrics["fisher/canonical/trace"] > 0


def test_a_missing_protocol_is_named(tmp_path):
    with pytest.raises(MeasurementError, match=r"Stranger.*protocols.Neurons"):
        run([SpectralSparsity()], tmp_path, max_steps=1)
