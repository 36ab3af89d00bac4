"""`gaugelab sweep`: every setting with every seed, and the tables of their results."""

import shlex
import shutil
import signal
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from ..console import quieten, say
from ..errors import RunError
from ..files import locked
from ..signals import stop_signals
from .checks import check_earlier_runs, check_folder, check_labels
from .index import read_runs, write_index
from .local import run_here
from .plan import REPLAYS, Job, Plan, read_plan
from .rounds import further_rounds, outcomes
from .tables import TABLES, write_tables


def run_sweep(args: Sequence[str]) -> None:
    given, options = _parse(args)
    plan, out = read_plan(given.sweep, options), Path(given.out).expanduser()
    quieten()
    check_folder(out)
    check_labels(plan.jobs)
    finished = check_earlier_runs(plan.jobs, out)

    sweep = _Sweep(plan, out, given)
    with locked(out), _exiting_on_signals():
        (out / "logs").mkdir(exist_ok=True)
        sweep.run(plan.jobs, finished)
        for jobs in further_rounds(plan, out):
            sweep.run(jobs, check_earlier_runs(jobs, out))
        shutil.rmtree(out / REPLAYS, ignore_errors=True)
        sweep.write_index()
        write_tables(out, read_runs(out))
    for label, text in outcomes(plan, out):
        say(label, text)
    say("results", ", ".join(str(out / name) for name in TABLES))
    say("report", f"gaugelab report {shlex.quote(str(out))}")
    if sweep.failed:
        raise RunError(
            f"{len(sweep.failed)} of {len(sweep.jobs)} runs failed; their output is in "
            f"{out / 'logs'}."
        )


class _Sweep:
    """The runs so far. They come in rounds: the grid, and then what refines it."""

    def __init__(self, plan: Plan, out: Path, given: Namespace) -> None:
        self.jobs: list[Job] = []
        self.failed: list[str] = []
        self._plan, self._out, self._given = plan, out, given

    def run(self, jobs: list[Job], finished: set[str]) -> None:
        self.jobs += jobs
        waiting, total = [job for job in jobs if job.name not in finished], len(self.jobs)
        if finished:
            say(f"{total - len(waiting)}/{total}", "had finished already")
        if not waiting:
            return
        with closing(self._start(waiting)) as endings:
            self.write_index()
            for done, (job, succeeded) in enumerate(endings, total - len(waiting) + 1):
                if not succeeded:
                    self.failed.append(job.name)
                    self.write_index()
                ending = job.name if succeeded else f"{job.name}  {_why(job, self._out)}"
                say(f"{done}/{total}", ending)

    def write_index(self) -> None:
        write_index(self._out, self.jobs, self.failed, self._plan.refinement)

    def _start(self, jobs: list[Job]) -> Generator[tuple[Job, bool]]:
        if self._given.slurm is None:
            return run_here(jobs, self._out, self._given.jobs, len(self._plan.jobs))
        from .slurm import run_on_slurm  # submitit is an extra

        return run_on_slurm(jobs, self._out, self._given.jobs, self._given.slurm)


def _parse(args: Sequence[str]) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(
        "gaugelab sweep", description="Any other option goes to every run.", allow_abbrev=False
    )
    parser.add_argument("sweep", help="a shipped sweep's name, or a YAML file")
    parser.add_argument("--out", required=True, help="the folder for the runs and the tables")
    parser.add_argument(
        "--jobs",
        type=int,
        help="runs at a time; by default one a GPU or a core. More share the GPUs",
    )
    parser.add_argument(
        "--slurm", nargs="*", metavar="NAME=VALUE", help="submit to Slurm, with these settings"
    )
    given, options = parser.parse_known_args(args)
    if given.jobs is not None and given.jobs < 1:
        raise RunError(f"--jobs must be positive, not {given.jobs}.")
    return given, options


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn a signal into an exit, on the way to which the runs are told to save and stop."""
    earlier = {n: signal.signal(n, lambda n, _: sys.exit(128 + n)) for n in stop_signals()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _why(job: Job, out: Path) -> str:
    """The last thing that a failed run said."""
    text = job.log(out).read_text("utf-8", errors="replace").strip()
    _, ours, message = text.rpartition("gaugelab: ")
    last = message if ours and "Traceback" not in message else text.rpartition("\n")[2]
    return f"FAILED: {textwrap.shorten(last, 300)}"
