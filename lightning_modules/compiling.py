"""Compile the whole of a training step, for models so small that launching kernels is its cost."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from .means import Scores


def compiled_score(trainer: Trainer, score: Callable[[Any], Scores]) -> Callable[[Any], Scores]:
    """`score` and its backward pass, compiled. Where it is safe, they replay as CUDA graphs.

    A replay overwrites the last one's gradients, which accumulation and DDP would still need.
    """
    alone = trainer.world_size == trainer.accumulate_grad_batches == 1
    graphed = alone and trainer.strategy.root_device.type == "cuda"
    compiled = torch.compile(score, mode="reduce-overhead" if graphed else None)

    def run(batch: Any) -> Scores:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(batch)

    return run


def compile_step_(optimizer: Optimizer) -> None:
    """Compile the optimizer's own work, and leave Lightning's closure outside of it."""
    compiled = torch.compile(optimizer.step)

    def step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        compiled()
        return loss

    vars(optimizer)["step"] = MethodType(step, optimizer)  # a schedule expects a method
