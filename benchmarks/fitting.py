"""`gaugelab fit` in this process, with a clock around its steps."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from timing import Seconds, now

from gaugelab.cli.main import main
from gaugelab.cli.runs.folder import RunFolder

NO_CALLBACKS = [f"--{name}=null" for name in ("drift", "fisher", "spectrum", "latent", "snapshots")]


class Stopwatch(Callback):
    """From the start of the first step after `warm_up` others, to the last one's end."""

    start = end = 0.0

    def __init__(self, warm_up: int = 0) -> None:
        self._warm_up = warm_up

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step == self._warm_up:
            Stopwatch.start = now()

    def on_validation_start(self, *args: Any) -> None:  # the last weights are always validated
        Stopwatch.end = now()


def fit(config: str, *options: str, warm_up: int = 0) -> tuple[Seconds, dict[str, Any]]:
    """The seconds of training, without measurements, and the run's summary."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        timed = ["--trainer.callbacks+=fitting.Stopwatch", f"--trainer.callbacks.warm_up={warm_up}"]
        main(["fit", "-c", config, *NO_CALLBACKS, *timed, f"--run_dir={folder}/run", *options])
        summary = RunFolder(Path(folder, "run")).read_summary()
    return Seconds(Stopwatch.end - Stopwatch.start), summary
