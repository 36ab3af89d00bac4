"""The `gaugelab` command, and the run folders that it writes.

`main` hands each command to one of five folders. `runs` trains, evaluates and reopens one run,
`inference` puts its model to use, `comparisons` holds two runs side by side, `sweeps` starts many,
and `reports` reads their results. Each imports only those before it.
"""

from typing import TYPE_CHECKING, Any

from .errors import RunError, RunWarning

if TYPE_CHECKING:
    from .runs.load import Run, load_run

__all__ = ["Run", "RunError", "RunWarning", "load_run"]


def __getattr__(name: str) -> Any:
    """Import torch only when it is wanted, so that `gaugelab configs` answers at once."""
    if name not in __all__:
        raise AttributeError(name)
    from .runs import load

    return getattr(load, name)
