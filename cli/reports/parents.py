"""The runs that a report's runs branched from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runs.branches.parent import stages_before
from ..runs.events import Curves
from ..runs.folder import RunFolder
from ..sweeps.index import SweepRun


@dataclass(frozen=True)
class Parents:
    """What a report says and draws of them.

    Attributes:
        names: Their folders.
        steps: The steps at which they were left.
        curves: Each one's own. For one that is gone, the part that its branch has copied.
    """

    names: list[str]
    steps: list[int]
    curves: list[Curves]

    @classmethod
    def of(cls, runs: Sequence[SweepRun]) -> "Parents":
        branches = [run for run in runs if "parent" in run.origin]
        branches.sort(key=lambda run: run.origin["branch_step"])
        latest = {run.origin["parent"]: run for run in branches}
        steps = sorted({run.origin["branch_step"] for run in branches})
        return cls(list(latest), steps, [_curves_of_parent(run) for run in latest.values()])


def _curves_of_parent(branch: SweepRun) -> Curves:
    parent, last = RunFolder(Path(branch.origin["parent"])), branch.origin["branch_step"]
    theirs, ours = parent.read_saved(), branch.folder.read_saved()
    if theirs and ours and stages_before(theirs.stages, last) == stages_before(ours.stages, last):
        return parent.read_curves()
    return {
        tag: shared
        for tag, curve in branch.folder.read_curves().items()
        if (shared := {step: value for step, value in curve.items() if step <= last})
    }
