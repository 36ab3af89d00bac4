"""What a sweep checks before it changes any file."""

from pathlib import Path

from ..errors import RunError
from ..runs.branches.parent import with_inherited_options
from ..runs.folder import RunFolder
from ..runs.identity import Identity
from ..runs.parser import Parser, as_config
from ..runs.request import Request
from .index import INDEX, read_index
from .plan import Job, words
from .tables import TABLES


def check_labels(jobs: list[Job]) -> None:
    """Resolve each setting's config, and raise unless its labels are true and set it apart."""
    cli = Parser("sweep", with_inherited_options(jobs[0].args))
    named: dict[str, str] = {}  # by resolved settings
    firsts: dict[str, Job] = {}  # by setting
    for job in jobs:
        firsts.setdefault(", ".join(words(job.labels)[:-1]) or "The sweep", job)
    for name, job in firsts.items():
        try:
            settings = cli.resolve(with_inherited_options(job.args))
            _check_grid_point(cli, job, settings)
        except RunError as error:
            raise RunError(f"{name}: {error}") from None
        if named.setdefault(settings, name) != name:
            raise RunError(
                f"'{named[settings]}' and '{name}' would be the same run: what sets them apart is "
                "overlaid by the grid or by the command line, or was a default already."
            )
    for job in {job.labels["seed"]: job for job in jobs}.values():  # each may have its own parent
        with_inherited_options(job.args)
    last = jobs[-1]  # the seed must hold too, and one seed could be the command line's own
    _check_grid_point(cli, last, cli.resolve(with_inherited_options(last.args)))


def check_folder(out: Path) -> None:
    """Raise if the sweep would overwrite something that is not an earlier start of a sweep."""
    if (out / INDEX).exists():
        read_index(out)
        return
    for path in (*(out / name for name in TABLES), RunFolder(out).checkpoint):
        if path.exists():
            raise RunError(f"{out} is not a sweep's folder, and holds {path.name}. Give another.")


def check_earlier_runs(jobs: list[Job], out: Path) -> set[str]:
    """The finished runs' names. Raises if any run that has begun had other settings or data."""
    finished = set()
    for job in (job for job in jobs if (out / job.name).exists()):
        try:
            request = Request("fit", job.options(out))
            request.check_data()
        except ValueError as error:
            raise RunError(f"{out / job.name}: {error}") from None
        if request.finished and RunFolder(out / job.name).read_summary().get("finished"):
            finished.add(job.name)
    return finished


def _check_grid_point(cli: Parser, job: Job, settings: str) -> None:
    """A label is true if giving its value once more changes nothing."""
    resolved = Identity(settings).options
    if resolved["seed_everything"] != int(job.labels["seed"]):
        raise RunError("The command line cannot set the seed: list the seeds under `seeds`.")
    finds_rate = "LearningRateFinder" in str(resolved["trainer.callbacks"])
    options = []
    for key, value in job.labels.items():
        if key in ("variant", "seed", "config") or key.endswith("+") or "{seed}" in value:
            continue
        if finds_rate and key.endswith(".lr"):
            raise RunError(f"LearningRateFinder would replace the grid's {key}.")
        options.append(f"--{key}={value}")

    def changes(*given: str) -> bool:
        return Identity(cli.resolve([*as_config(settings), *given])).options != resolved

    # All at once, and backwards, so that an option comes after any other that overlaid it.
    if options and changes(*reversed(options)):
        for option in filter(changes, options):
            raise RunError(
                f"The grid's {option.removeprefix('--')} is overlaid by a later option, on the "
                "command line or in the grid, so the label would be false."
            )
