"""A sweep's index, `sweep.json`, and its runs read back under labels that they vouch for."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAMLError

from ..errors import RunError
from ..files import FORMAT, read_json, write_json
from ..runs.folder import RunFolder
from ..runs.headlines import Metrics
from ..runs.identity import CIRCUMSTANCES, LOCATIONS, Identity, is_within, outermost
from ..yaml_files import by_option, load_yaml
from .plan import Job, as_text
from .search import Refinement

INDEX = "sweep.json"
DATA_LABEL = "data_hash"


@dataclass(frozen=True)
class SweepRun:
    """One run, as its own folder describes it.

    Attributes:
        folder: Where it is kept.
        labels: What tells it from the others.
        status: `failed` if its last start ended in an error.
        summary: Its `summary.json`; empty unless it has finished.
        identity: From its checkpoint, or else its `config.yaml`; None if it has not begun.
        metrics: What its model and callbacks declared.
        origin: A branch's `parent` and `branch_step`.
    """

    folder: RunFolder
    labels: dict[str, str]
    status: Literal["finished", "unfinished", "failed"]
    summary: dict[str, Any]
    identity: Identity | None
    metrics: Metrics
    origin: dict[str, Any]

    @classmethod
    def read(cls, path: Path, labels: dict[str, str], failed: bool = False) -> "SweepRun":
        folder = RunFolder(path)
        saved, summary = folder.read_saved(), folder.read_summary()
        written = None if saved else folder.read_config()
        identity = saved.identity if saved else Identity(written) if written else None
        metrics, origin = (saved.metrics, saved.origin) if saved else (Metrics(), {})
        if summary.get("finished") and (saved is None or saved.step == summary["step"]):
            return cls(folder, labels, "finished", summary, identity, metrics, origin)
        status = "failed" if failed else "unfinished"
        return cls(folder, labels, status, {}, identity, metrics, origin)

    @property
    def setting(self) -> tuple[tuple[str, str], ...]:
        """Its labels but for the seed."""
        return tuple(item for item in self.labels.items() if item[0] != "seed")


def write_index(
    out: Path, jobs: list[Job], failed: Iterable[str], refinement: Refinement | None = None
) -> None:
    """Which runs make up the sweep. A report can be made from this while they are going."""
    failed = set(failed)
    runs = [{"name": job.name, "labels": job.labels, "failed": job.name in failed} for job in jobs]
    ranking = {"by": refinement.by, "better": refinement.better} if refinement else {}
    write_json(out / INDEX, {"format": FORMAT, "runs": runs} | ranking)


def read_ranking(out: Path) -> tuple[str | None, str | None]:
    """The `by` and `better` with which the sweep was refined, if it was."""
    index = read_json(out / INDEX) if (out / INDEX).is_file() else {}
    return index.get("by"), index.get("better")


def read_index(out: Path) -> list[dict[str, Any]]:
    if not isinstance(runs := read_json(out / INDEX).get("runs"), list):
        raise RunError(f"{out / INDEX} was not written by the gaugelab command.")
    return runs


def read_runs(out: Path) -> list[SweepRun]:
    """The sweep's runs. Those that share their labels differ in nothing but the seed.

    A grid's label takes the value in the run's own settings. Whatever else differs among the seeds
    of a setting, as when one of them was made longer, becomes one more label.
    """
    runs = [SweepRun.read(out / r["name"], r["labels"], r["failed"]) for r in read_index(out)]
    runs = [replace(run, labels=_resolved_labels(run)) for run in runs]
    names = [*_options_that_differ_among_seeds(runs), *[DATA_LABEL] * _data_differs(runs)]
    return [
        replace(run, labels=dict(run.setting) | _values(run, names) | {"seed": run.labels["seed"]})
        for run in runs
    ]


def read_label(text: str) -> Any:
    try:
        return load_yaml(text)
    except YAMLError:
        return text


def _resolved_labels(run: SweepRun) -> dict[str, str]:
    labels, options = dict(run.labels), run.identity.options if run.identity else {}
    for key, text in run.labels.items():
        ((name, _),) = by_option({"seed_everything" if key == "seed" else key: None})
        if "{seed}" in text:  # it stands for one value a seed
            continue
        if name in options and not is_within(name, CIRCUMSTANCES | LOCATIONS):
            labels[key] = text if _agrees(text, options[name]) else as_text(options[name])
    return labels


def _agrees(text: str, resolved: Any) -> bool:
    """Whether a label is another spelling of the value, as `1e-3` or a class's short name is."""
    typed = read_label(text)
    if isinstance(typed, dict | list):
        return True  # the parser completes these, and `check_labels` has seen them hold
    if isinstance(resolved, str):
        return resolved.rpartition(".")[2] == text.rpartition(".")[2] or resolved == str(typed)
    return typed == resolved or text == str(resolved)


def _options_that_differ_among_seeds(runs: list[SweepRun]) -> list[str]:
    seen: dict[tuple[Any, str], set[str]] = defaultdict(set)
    for run in runs:
        for name, value in run.identity.options.items() if run.identity else ():
            seen[run.setting, name].add(repr(value))
    free = CIRCUMSTANCES | LOCATIONS | {"seed_everything", "branch_from", "weights_from"}
    names = (name for (_, name), values in seen.items() if len(values) > 1)
    return outermost([name for name in dict.fromkeys(names) if not is_within(name, free)])


def _data_differs(runs: list[SweepRun]) -> bool:
    """Whether two runs that asked for the same data read different contents."""
    hashes: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        if (identity := run.identity) and identity.data and identity.data_hash:
            asked = [item for item in identity.options.items() if is_within(item[0], {"data"})]
            located = [item for item in asked if item[0] in LOCATIONS]
            asked = [item for item in asked if not is_within(item[0], CIRCUMSTANCES | LOCATIONS)]
            seed = None if identity.data.get("same_for_every_seed", True) else run.labels["seed"]
            for place in (located, run.setting):  # one path, or one setting wherever it was read
                hashes[repr((asked, place, seed, list(identity.data)))].add(identity.data_hash)
    return any(len(found) > 1 for found in hashes.values())


def _values(run: SweepRun, names: list[str]) -> dict[str, str]:
    if run.identity is None:
        return dict.fromkeys(names, "")
    digest = run.identity.data_hash or ""
    if run.identity.data and "content_hash" not in run.identity.data:
        digest = hashlib.sha256(digest.encode()).hexdigest()  # format 1's is a list
    known = run.identity.options | {DATA_LABEL: digest[:8]}
    return {name: as_text(known.get(name)) for name in names}
