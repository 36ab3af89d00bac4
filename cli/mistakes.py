"""A user's mistake ends the command with a message. A bug keeps its traceback."""

import errno
import os
import sys
import threading
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..callbacks import MeasurementError
from ..datamodules import DataError
from ..lightning_modules import ModelError
from ..optim import GaugeError
from .errors import RunError

_OURS = (DataError, GaugeError, MeasurementError, ModelError, RunError)
_MISTAKES = (*_OURS, ArgumentError, MisconfigurationException)
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


@contextmanager
def exit_on_mistakes() -> Iterator[None]:
    earlier_hook = threading.excepthook

    def report_in_thread(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard's writer raises a full disk in its thread, and again at the next flush.
        if not _is_mistake(failure.exc_value):
            earlier_hook(failure)

    threading.excepthook = report_in_thread
    try:
        yield
    except KeyboardInterrupt:  # before training began; during it, `Guard` saves first
        sys.exit(130)
    except Exception as error:
        if not _is_mistake(error):
            raise
        # Each rank speaks for itself: only one of them may have met, say, the damaged image.
        rank = next(filter(None, map(os.environ.get, ("RANK", "SLURM_PROCID", "LOCAL_RANK"))), "0")
        sys.exit(f"gaugelab{f' (rank {rank})' if rank != '0' else ''}: {error}")
    finally:
        threading.excepthook = earlier_hook


@contextmanager
def unwrapping_mistakes() -> Iterator[None]:
    """Raise a constructor's own refusal, and not the ValueError that jsonargparse wraps it in."""
    try:
        yield
    except ValueError as error:
        if not _is_mistake(error) and _is_mistake(cause := error.__cause__):
            raise cause from None  # pyright: ignore[reportGeneralTypeIssues]
        raise


def _is_mistake(error: BaseException | None) -> bool:
    return isinstance(error, _MISTAKES) or (
        isinstance(error, OSError) and error.errno in _UNWRITABLE
    )
