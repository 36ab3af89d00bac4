"""What each callback tells the command line about itself, and what it refuses at the start."""

import pytest
from lightning.pytorch import Callback, Trainer
from test_strangers import Stranger

from gaugelab import callbacks
from gaugelab.datamodules import ModularTable


@pytest.mark.parametrize("name", ["RowAblation", "OrdinalGeometry", "LatentGeometry"])
def test_the_wrong_module_is_refused_before_the_run_starts(name):
    class Started(Callback):
        def on_fit_start(self, *_):
            pytest.fail("the run started")

    watchers = [getattr(callbacks, name)(), Started()]
    trainer = Trainer(callbacks=watchers, logger=False, enable_checkpointing=False, max_steps=1)
    with pytest.raises(callbacks.MeasurementError, match=f"{name} cannot measure Stranger"):
        trainer.fit(Stranger(), datamodule=ModularTable(7))
