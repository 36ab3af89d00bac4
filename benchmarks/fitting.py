"""`gaugelab fit` in this process, with a clock around its steps."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from timing import Seconds, now

from gaugelab.cli.main import main
from gaugelab.cli.runs.folder import RunFolder

NO_CALLBACKS = [f"--{slot}=null" for slot in ("drift", "fisher", "spectrum", "latent", "snapshots")]


class Stopwatch(Callback):
    """From the first step's start to the last one's end, with all that lies between them."""

    start = end = 0.0

    def on_train_start(self, *args: Any) -> None:
        Stopwatch.start = now()

    def on_validation_start(self, *args: Any) -> None:  # the last weights are always validated
        Stopwatch.end = now()


def fit(config: str, *options: str) -> tuple[Seconds, dict[str, Any]]:
    """The seconds of training, without measurements, and the run's summary."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        timed = ["--trainer.callbacks+=fitting.Stopwatch", f"--run_dir={folder}/run"]
        main(["fit", "-c", config, *NO_CALLBACKS, *timed, *options])
        summary = RunFolder(Path(folder, "run")).read_summary()
    return Seconds(Stopwatch.end - Stopwatch.start), summary
