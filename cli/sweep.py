"""`gaugelab sweep`: every setting with every seed, and the tables of their results."""

import shlex
import textwrap
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from .console import say
from .errors import RunError
from .folder import RunFolder
from .launch import run_here
from .plan import Job, read_plan
from .tables import write_index, write_tables


def run_sweep(args: Sequence[str]) -> None:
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
    jobs, out = read_plan(given.sweep, options), Path(given.out).expanduser()
    if given.slurm is None:
        endings = run_here(jobs, out, given.jobs)
    else:
        from .slurm import run_on_slurm

        endings = run_on_slurm(jobs, out, given.jobs, given.slurm)

    failed: list[Job] = []
    with RunFolder(out).locked(), closing(endings):
        (out / "logs").mkdir(exist_ok=True)
        write_index(out, jobs, failed)
        for done, (job, succeeded) in enumerate(endings, 1):
            if not succeeded:
                failed.append(job)
                write_index(out, jobs, failed)
            say(f"{done}/{len(jobs)}", job.name if succeeded else f"{job.name}  {_why(job, out)}")
        write_tables(out, jobs, failed)
    say("results", f"{out / 'results.csv'}, {out / 'curves.csv'}")
    say("report", f"gaugelab report {shlex.quote(str(out))}")
    if failed:
        raise RunError(
            f"{len(failed)} of {len(jobs)} runs failed; their output is in {out / 'logs'}."
        )


def _why(job: Job, out: Path) -> str:
    """The last thing that a failed run said."""
    text = job.log(out).read_text("utf-8", errors="replace").strip()
    _, ours, message = text.rpartition("gaugelab: ")
    last = message if ours and "Traceback" not in message else text.rpartition("\n")[2]
    return f"FAILED: {textwrap.shorten(last, 300)}"
