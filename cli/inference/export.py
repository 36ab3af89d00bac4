"""`gaugelab export`: a run's network in the format of its own library.

A model's `export(folder, data)` writes it, and returns the Python that loads it from `{folder}`.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file

from ..console import say
from ..errors import RunError
from ..files import writing
from ..runs.folder import RunFolder
from ..runs.load import Run
from ..runs.weights import EXPORTED
from .options import open_run, parser_for


def run_export(args: Sequence[str]) -> None:
    parser = parser_for("export")
    parser.add_argument("--out", required=True, help="a new or an empty folder")
    given = parser.parse_args(args)
    out = Path(given.out).expanduser()
    if out.exists() and (not out.is_dir() or any(out.glob("[!.]*"))):
        raise RunError(f"{out} exists, and is not an empty folder. Give a new or an empty one.")

    run = open_run(given)
    task, parent = run.task, out.resolve().parent
    with writing(out):
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=parent, prefix=".export-") as partial:
            loading = _write(run, task, Path(partial))
            out.mkdir(exist_ok=True)
            for path in Path(partial).iterdir():
                shutil.move(path, out / path.name)
    say("exported", f"{run.folder} at step {run.step:,} to {out}")
    say("load it", loading.format(folder=str(out)))


def _write(run: Run, task: Any, folder: Path) -> str:
    if hasattr(task, "save_preprocessing"):
        task.save_preprocessing(folder)
    model: Any = run.model
    if hasattr(model, "export"):
        return model.export(folder, task)
    weights = {name: x.contiguous().clone() for name, x in run.network.state_dict().items()}
    save_file(weights, folder / EXPORTED, metadata={"format": "pt"})
    shutil.copyfile(RunFolder(run.folder).config, folder / "config.yaml")
    return f"safetensors.torch.load_file({{folder!r}} + '/{EXPORTED}')"
