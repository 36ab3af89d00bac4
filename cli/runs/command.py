"""The commands that need a model: fit, validate, test, predict, figures, gauges and prepare."""

from collections.abc import Sequence

from ..console import quieten, say
from ..cpu import tune_process
from ..errors import RunError
from .evaluate import evaluate
from .figures import draw_figures
from .fit import fit
from .request import EVALUATIONS, Request


def run_command(command: str, options: Sequence[str]) -> None:
    if command not in ("fit", *EVALUATIONS, "gauges", "prepare"):
        raise RunError(f"{command!r} is not a command. `gaugelab --help` lists them.")
    quieten()
    tune_process()
    request = Request(command, options)
    if command == "fit":
        fit(request)
    elif command == "figures":
        draw_figures(request)
    elif command in EVALUATIONS:
        evaluate(request)
    elif command == "gauges":
        request.build()
        model = request.cli.model
        if not hasattr(type(model), "symmetries"):
            raise RunError(f"{type(model).__name__} has no `symmetries`; call find_gauges on it.")
        print(model.symmetries)
    else:
        request.build()
        if request.cli.datamodule is not None:
            request.cli.datamodule.prepare_data()
        say("ready", "the data needs nothing more")
