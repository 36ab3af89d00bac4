"""What `test_simulated_device` runs in the simulator's process."""

import os
import sys
import warnings

import simulator
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from runs import small
from simulator import Timeline
from torch.utils.data import DataLoader
from twins import TARGETS, TOKENS, train, transformer

from gaugelab.callbacks import ScheduledCallback, scheduled
from gaugelab.cli.main import main
from gaugelab.cli.runs import adapters, record
from gaugelab.lightning_modules import GaugedModule
from gaugelab.optim import DDCAdam, GaugeWarning, find_gauges


def start():
    simulator.install()
    warnings.simplefilter("error", GaugeWarning)
    ScheduledCallback.is_due = lambda self, step: step == 0
    for module in (scheduled, record, adapters):
        module.publish_figure = lambda *_: None


def within(folder, environment, function, *args):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["gaugelab"]
    Timeline.waits, Timeline.has_float64 = {}, True
    try:
        with simulator.Dispatch():
            return function(*args)
    except SystemExit as error:
        raise RuntimeError(error.code) from error  # or it would end the tests


def fit(config, options, steps=6):
    """The waits by step. No step logs, validates or measures but the first and the last."""
    quiet = ["--trainer.log_every_n_steps=1000", "--trainer.val_check_interval=1000"]
    watched = ["--trainer.callbacks+=simulator.Timeline", "--run_dir=run", *simulator.OPTIONS]
    main(small(config, *quiet, *options, *watched, steps=steps))
    return Timeline.waits


def fit_resume_and_evaluate(config, options):
    waits = fit(config, options)
    main(["fit", "--run_dir=run", "--trainer.max_steps=7"])
    for command in ("validate", "predict"):
        main([command, "--run_dir=run", *simulator.OPTIONS])
    return waits


def fit_dict_batches():
    batch = {"input": torch.randn(6, 4), "labels": torch.tensor([0, 1, 2, 0, -100, 1])}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    device = {"accelerator": simulator.NAME, "strategy": simulator.NAME}
    trainer = Trainer(max_steps=6, callbacks=[Timeline()], **device, **quiet)
    trainer.fit(Classifier(), DataLoader([batch] * 6, batch_size=None))
    return Timeline.waits


def train_without_float64():
    """The number of gauges and the losses, in a plain loop on a device like Apple's."""
    Timeline.has_float64 = False
    model = transformer(torch.float32).to(simulator.NAME)
    tokens, targets = TOKENS.to(simulator.NAME), TARGETS.to(simulator.NAME)
    optimizer = DDCAdam(model.parameters(), gauges := find_gauges(model, tokens[:2], logits=True))
    losses = [
        train(model, optimizer, n, lambda m: F.cross_entropy(m(tokens), targets)) for n in (0, 12)
    ]
    return len(gauges), losses


class Classifier(GaugedModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(4, 3)

    def example_input(self):
        return torch.randn(2, 4, device=self.device)


class ReadsTheLoss(Callback):
    def on_before_backward(self, trainer, module, loss):
        loss.item()


class MixesDevices(Callback):
    def on_before_backward(self, trainer, module, loss):
        loss * torch.ones(2)


class ExpectsTF32(ScheduledCallback):
    def on_before_backward(self, trainer, module, loss):
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cudnn.allow_tf32

    def measure(self, trainer, module):
        return {"tf32": torch.backends.cuda.matmul.allow_tf32 + torch.backends.cudnn.allow_tf32}
