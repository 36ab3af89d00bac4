"""The entry point: quick commands without torch, and users' mistakes without a traceback."""

import errno
import gc
import os
import sys
from argparse import ArgumentError
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from .. import configs

USAGE = """\
usage: gaugelab COMMAND [options]

  fit -c CONFIG              train, or with --run_dir=DIR start there or resume
  validate --run_dir=DIR     evaluate a run; also test and predict
  sweep SWEEP --out DIR      run seeds x settings, side by side
  report DIR                 write DIR/report.html, for a run or a sweep
  gauges -c CONFIG           list the symmetries of a config's model
  prepare -c CONFIG          download and cache a config's data
  configs                    list the shipped configs and sweeps

CONFIG is a shipped config's name or a YAML file; later ones and options overlay earlier ones.
`gaugelab COMMAND --help` lists the options, and `--print_config` shows their values."""


def main(args: Sequence[str] | None = None) -> None:
    """Run one command; `args` stands in for the command line."""
    own_process, args = args is None, list(sys.argv[1:] if args is None else args)
    if args in ([], ["-h"], ["--help"]):
        print(USAGE)
    elif args == ["--version"]:
        print(f"gaugelab {version('gaugelab')}")
    elif args == ["configs"]:
        lines = []
        for command, folder in (("fit -c", configs.RUNS), ("sweep", configs.SWEEPS)):
            names = configs.descriptions(folder).items()
            lines += [f"gaugelab {command} ...", *(f"  {name:<21}{text}" for name, text in names)]
        sys.stdout.write("\n".join(lines) + "\n")
    else:
        if own_process:
            _import_for_good()
        _run(args)


def _import_for_good() -> None:
    """Spare the garbage collector the libraries' million objects: at import, in a run, at exit."""
    gc.disable()
    import_module(".command", __package__)
    gc.freeze()
    gc.enable()


def _run(args: list[str]) -> None:
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    from ..callbacks import MeasurementError
    from ..datamodules import DataError
    from ..lightning_modules import ModelError
    from ..optim import GaugeError
    from .command import run_command
    from .errors import RunError
    from .report import run_report
    from .sweep import run_sweep

    mistakes = (ArgumentError, MisconfigurationException)
    mistakes += (DataError, GaugeError, MeasurementError, ModelError, RunError)
    if str(Path.cwd()) not in sys.path:  # last, so that a user's file can shadow no library
        sys.path.append(str(Path.cwd()))
    try:
        if args[0] == "sweep":
            run_sweep(args[1:])
        elif args[0] == "report":
            run_report(args[1:])
        else:
            run_command(args)
    except ValueError as error:  # jsonargparse wraps what a constructor raises
        cause = error if isinstance(error, mistakes) else error.__cause__
        if not isinstance(cause, mistakes):
            raise
        _fail(cause)
    except mistakes as error:
        _fail(error)
    except OSError as error:  # from whichever logger or figure met it first
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        _fail(error)
    except KeyboardInterrupt:  # before training began; during it, `Guard` saves first
        sys.exit(130)


def _fail(error: BaseException) -> None:
    # Each rank speaks for itself: only one of them may have met, say, the damaged image.
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK")
    sys.exit(f"gaugelab{f' (rank {rank})' if rank not in (None, '0') else ''}: {error}")
