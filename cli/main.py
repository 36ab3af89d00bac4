"""The entry point: it answers the quick commands without torch, and hands on the others."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from .. import configs
from .console import shorten_warnings

USAGE = """\
usage: gaugelab COMMAND [options]

  fit -c CONFIG              train, or with --run_dir=DIR start there or resume
  validate --run_dir=DIR     evaluate a run; also test and predict
  sweep SWEEP --out DIR      run seeds x settings, side by side
  report DIR                 write DIR/report.html, for a run or a sweep
  compare RUN RUN            compare two runs or snapshots, as functions and as weights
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
            shorten_warnings()
        _run(args[0], args[1:])


def _import_for_good() -> None:
    """Spare the garbage collector the libraries' million objects: at import, in a run, at exit."""
    gc.disable()
    import_module(".runs.command", __package__)
    gc.freeze()
    gc.enable()


def _run(command: str, options: list[str]) -> None:
    from .mistakes import exit_on_mistakes

    with exit_on_mistakes():
        if command == "sweep":
            from .sweeps.command import run_sweep

            run_sweep(options)
        elif command == "report":
            from .reports.command import run_report

            run_report(options)
        elif command == "compare":
            from .comparisons.command import run_compare

            run_compare(options)
        else:
            from .runs.command import run_command

            run_command(command, options)
