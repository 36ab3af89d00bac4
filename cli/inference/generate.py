"""`gaugelab generate`: continue a prompt with a run's language model."""

from collections.abc import Sequence
from typing import Any

import torch

from ..console import printable
from ..errors import RunError
from .options import best_device, open_run, parser_for


def run_generate(args: Sequence[str]) -> None:
    parser = parser_for("generate")
    parser.add_argument("--prompt", required=True, help="the text to continue")
    parser.add_argument("--max_tokens", type=int, default=100, help="new tokens; by default 100")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest")
    parser.add_argument("--top_k", type=int, help="sample among only so many of the likeliest")
    parser.add_argument("--seed", type=int, default=0, help="of the sampling")
    given = parser.parse_args(args)

    run = open_run(given)
    model: Any = run.model
    if not (hasattr(model, "generate") and hasattr(run.task, "encode")):
        raise RunError(f"{run.folder} is a run of {type(model).__name__}, not of a language model.")
    prompt = run.task.encode(given.prompt)
    torch.manual_seed(given.seed)
    tokens = model.to(best_device()).generate(
        prompt, given.max_tokens, given.temperature, given.top_k
    )
    print(printable(run.task.decode(tokens)))
