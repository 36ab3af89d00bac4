"""Start a sweep's runs as one Slurm array, through submitit."""

import signal
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from ..errors import RunError
from ..signals import stop_signals
from .plan import Job

try:
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError
    from submitit.helpers import DelayedSubmission, as_completed
except ImportError:
    raise RunError("--slurm needs submitit: install gaugelab with its `slurm` extra.") from None

DEFAULTS = {"job_name": "gaugelab", "time": 60, "signal_delay_s": 120}
MAX_TIMEOUTS = 100  # requeues of one run at its time limit


@dataclass
class Task:
    """One run on a node. It is a child process, so that submitit's signals stay apart from ours."""

    options: list[str]
    log: Path
    child: "subprocess.Popen[bytes] | None" = None

    def __call__(self) -> int:
        command = [sys.executable, "-m", "gaugelab.cli", "fit", *self.options]
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(command, stdout=log, stderr=log)
        signal.signal(signal.SIGTERM, self._save_and_die)  # submitit would ignore it
        for number in {*stop_signals()} - {signal.SIGTERM, signal.SIGUSR2}:  # the last is its own
            signal.signal(number, lambda *_: self._stop())
        return _ended(self.child)

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this before a requeue: have the run save, and start it again as it was."""
        self._stop()
        return DelayedSubmission(Task(self.options, self.log))

    def _stop(self) -> None:
        if self.child:
            self.child.terminate()
            _ended(self.child)

    def _save_and_die(self, number: int, frame: FrameType | None) -> None:
        """It leaves no result, so that a job which Slurm requeues does not count as ended."""
        self._stop()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def run_on_slurm(
    jobs: list[Job], out: Path, workers: int | None, settings: Sequence[str]
) -> Generator[tuple[Job, bool]]:
    """Submit the jobs now. The result gives each as it ends, and whether it succeeded."""
    executor = _executor(out, settings, workers)
    try:
        tasks = [Task(job.options(out), job.log(out)) for job in jobs]
        submitted = dict(zip(executor.submit_array(tasks), jobs, strict=True))
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(f"Slurm refused the sweep: {error}") from None
    return _endings(submitted, out)


def _endings(submitted: dict[Any, Job], out: Path) -> Generator[tuple[Job, bool]]:
    try:
        for entry in as_completed(list(submitted), poll_frequency=2):
            job = submitted.pop(entry)
            try:
                yield job, not any(entry.results())
            except (FailedJobError, UncompletedJobError):
                with job.log(out).open("a") as log:
                    print(f"Slurm ended job {entry.job_id}; see {entry.paths.stderr}", file=log)
                yield job, False
    finally:
        for entry in submitted:
            entry.cancel(check=False)


def _executor(out: Path, settings: Sequence[str], workers: int | None) -> SlurmExecutor:
    parameters: dict[str, Any] = DEFAULTS | ({"array_parallelism": workers} if workers else {})
    for name, _, value in (setting.partition("=") for setting in settings):
        parameters[name] = int(value) if value.isdecimal() else value
    if not isinstance(parameters["time"], int):
        raise RunError(f"--slurm takes its time in minutes, not as {parameters['time']!r}.")
    try:
        executor = SlurmExecutor(out / "slurm", max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(**parameters)
    except (RuntimeError, ValueError) as error:
        raise RunError(f"--slurm: {error}") from None
    return executor


def _ended(child: "subprocess.Popen[bytes]") -> int:
    """Like `wait`, which would deadlock when a signal's handler calls it inside another."""
    while (code := child.poll()) is None:
        time.sleep(0.2)
    return code
