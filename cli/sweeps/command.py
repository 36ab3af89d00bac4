"""`gaugelab sweep`: every setting with every seed, and the tables of their results."""

import shlex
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
from ..runs.guard import SIGNALS
from .checks import check_earlier_runs, check_folder, check_labels
from .index import read_runs, write_index
from .local import run_here
from .plan import Job, read_plan
from .tables import TABLES, write_tables


def run_sweep(args: Sequence[str]) -> None:
    given, options = _parse(args)
    jobs, out = read_plan(given.sweep, options), Path(given.out).expanduser()
    quieten()
    check_folder(out)
    check_labels(jobs)
    finished = check_earlier_runs(jobs, out)
    waiting, failed = [job for job in jobs if job.name not in finished], []

    with locked(out), _exiting_on_signals():
        (out / "logs").mkdir(exist_ok=True)
        with closing(_start(waiting, out, given, len(jobs))) as endings:
            write_index(out, jobs, failed)
            if finished:
                say(f"{len(finished)}/{len(jobs)}", "had finished already")
            for done, (job, succeeded) in enumerate(endings, len(finished) + 1):
                if not succeeded:
                    failed.append(job.name)
                    write_index(out, jobs, failed)
                ending = job.name if succeeded else f"{job.name}  {_why(job, out)}"
                say(f"{done}/{len(jobs)}", ending)
        write_tables(out, read_runs(out))
    say("results", ", ".join(str(out / name) for name in TABLES))
    say("report", f"gaugelab report {shlex.quote(str(out))}")
    if failed:
        raise RunError(
            f"{len(failed)} of {len(jobs)} runs failed; their output is in {out / 'logs'}."
        )


def _parse(args: Sequence[str]) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(
        "gaugelab sweep", description="Any other option goes to every run.", allow_abbrev=False
    )
    parser.add_argument("sweep", help="a shipped sweep's name, or a YAML file")
    parser.add_argument("--out", required=True, help="the folder for the runs and the tables")
    parser.add_argument("--jobs", type=int, help="runs at a time; by default one a GPU, or a core")
    parser.add_argument(
        "--slurm", nargs="*", metavar="NAME=VALUE", help="submit to Slurm, with these settings"
    )
    given, options = parser.parse_known_args(args)
    if given.jobs is not None and given.jobs < 1:
        raise RunError(f"--jobs must be positive, not {given.jobs}.")
    return given, options


def _start(jobs: list[Job], out: Path, given: Namespace, total: int) -> Generator[tuple[Job, bool]]:
    if given.slurm is None or not jobs:
        return run_here(jobs, out, given.jobs, total)
    from .slurm import run_on_slurm  # submitit is an extra

    return run_on_slurm(jobs, out, given.jobs, given.slurm)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn a signal into an exit, on the way to which the runs are told to save and stop."""
    earlier = [signal.signal(number, lambda n, _: sys.exit(128 + n)) for number in SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(SIGNALS, earlier, strict=True):
            signal.signal(number, handler)


def _why(job: Job, out: Path) -> str:
    """The last thing that a failed run said."""
    text = job.log(out).read_text("utf-8", errors="replace").strip()
    _, ours, message = text.rpartition("gaugelab: ")
    last = message if ours and "Traceback" not in message else text.rpartition("\n")[2]
    return f"FAILED: {textwrap.shorten(last, 300)}"
