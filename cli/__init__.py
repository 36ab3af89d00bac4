"""The `gaugelab` command, and the run folders that it writes."""

from typing import TYPE_CHECKING, Any

from .errors import RunError

if TYPE_CHECKING:
    from .load import Run, load_run

__all__ = ["Run", "RunError", "load_run"]


def __getattr__(name: str) -> Any:
    """Import torch only when it is wanted, so that `gaugelab configs` answers at once."""
    if name not in __all__:
        raise AttributeError(name)
    from . import load

    return getattr(load, name)
