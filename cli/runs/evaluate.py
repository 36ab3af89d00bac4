"""`gaugelab validate`, `test` and `predict`."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..console import say
from ..files import replacing, write_json
from .request import Request
from .trainers import evaluation_trainer


def evaluate(request: Request) -> None:
    """Print the results, and keep them in the run's folder if one was named."""
    cli, folder = request.cli, request.folder
    assert request.saved is not None
    request.build()
    trainer = evaluation_trainer(cli)
    arguments = {
        "datamodule": cli.datamodule,
        "ckpt_path": request.checkpoint,
        "weights_only": True,
    }
    if cli.command == "predict":
        batches = trainer.predict(cli.model, **arguments)
        _save_predictions(trainer, batches, folder.path if folder else Path())
        return
    getattr(trainer, cli.command)(cli.model, verbose=False, **arguments)
    if trainer.is_global_zero:
        values = {tag: float(value) for tag, value in sorted(trainer.callback_metrics.items())}
        values["step"] = request.saved.step
        for tag, value in values.items():
            print(f"{tag:<{max(map(len, values))}}  {value:.6g}")
        if folder:
            write_json(folder.path / f"{cli.command}.json", values)


def _save_predictions(trainer: Trainer, batches: Any, folder: Path) -> None:
    ranks = [batches]
    if trainer.world_size > 1:
        ranks = [None] * trainer.world_size
        torch.distributed.all_gather_object(ranks, batches)
    if trainer.is_global_zero:
        joined: Any = [batch for batches in ranks for batch in batches or []]
        if isinstance(joined[0], dict):
            joined = {key: torch.cat([batch[key] for batch in joined]) for key in joined[0]}
        with replacing(folder / "predictions.pt") as file:
            torch.save(joined, file)
        say("wrote", str(folder / "predictions.pt"))
