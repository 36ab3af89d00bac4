"""`gaugelab predict --inputs`: the likeliest classes of a user's own files."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..console import printable, say
from ..csv_files import write_csv
from ..errors import RunError
from .options import best_device, open_run, parser_for

BATCH_SIZE = 32


def run_predict(args: Sequence[str]) -> None:
    parser = parser_for("predict")
    parser.add_argument("--inputs", nargs="+", required=True, help="files, or folders of them")
    parser.add_argument("--top_k", type=int, default=3, help="classes for each file; by default 3")
    parser.add_argument("--out", help="a CSV file; by default predictions.csv in the run's folder")
    given = parser.parse_args(args)
    if given.top_k < 1:
        raise RunError(f"--top_k must be positive, not {given.top_k}.")
    if given.out and not given.out.lower().endswith(".csv"):
        raise RunError(f"--out must name a .csv file, not {given.out}.")

    run, device = open_run(given), best_device()
    task, model = run.task, run.model.to(device)
    if not hasattr(task, "read_inputs"):
        raise RunError(f"{type(task).__name__} reads no files. Without --inputs, it takes a split.")
    paths = [path for place in given.inputs for path in task.find_inputs(Path(place).expanduser())]
    rows = []
    for start in range(0, len(paths), BATCH_SIZE):
        batch = paths[start : start + BATCH_SIZE]
        with torch.no_grad():
            probabilities = model(task.read_inputs(batch).to(device)).double().softmax(1)
        top = probabilities.topk(min(given.top_k, len(task.classes)))
        for path, values, labels in zip(batch, *(part.tolist() for part in top), strict=True):
            name = printable(str(path))
            found = [(task.classes[label], p) for label, p in zip(labels, values, strict=True)]
            print(f"{name}  {printable(', '.join(f'{label} {p:.1%}' for label, p in found))}")
            rows += [(name, rank, label, p) for rank, (label, p) in enumerate(found, 1)]
    out = Path(given.out).expanduser() if given.out else run.folder / "predictions.csv"
    write_csv(out, ["file", "rank", "class", "probability"], rows)
    say("wrote", str(out))
