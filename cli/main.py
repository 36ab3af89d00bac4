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
  fit --branch_from=DIR      train on from a --branch_step of that run, with changed settings
  validate --run_dir=DIR     evaluate a run; also test and predict
  figures --run_dir=DIR      draw the figures of a run that has none, such as a sweep's later seed
  predict --run_dir=DIR --inputs PATH...   classify your own image files
  generate --run_dir=DIR --prompt TEXT     continue a text with a language model
  export --run_dir=DIR --out DIR           write the network for transformers, timm or safetensors
  sweep SWEEP --out DIR      run seeds x settings, side by side
  report DIR                 write DIR/report.html, for a run or a sweep
  compare RUN RUN            compare two runs or snapshots, as functions and as weights
  gauges -c CONFIG           list the symmetries of a config's model
  prepare -c CONFIG          download and cache a config's data
  configs                    list the shipped configs and sweeps

CONFIG is a shipped config's name or a YAML file; later ones and options overlay earlier ones.
`gaugelab COMMAND --help` lists the options, and `--print_config` shows their values."""

# The commands that take no config, each by the module that has its `run_<command>`.
_OWN_PARSERS = {
    "compare": ".comparisons.command",
    "export": ".inference.export",
    "generate": ".inference.generate",
    "report": ".reports.command",
    "sweep": ".sweeps.command",
}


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
        on_files = command == "predict" and any(x.split("=")[0] == "--inputs" for x in options)
        if module := ".inference.predict" if on_files else _OWN_PARSERS.get(command):
            getattr(import_module(module, __package__), f"run_{command}")(options)
        else:
            from .runs.command import run_command

            run_command(command, options)
