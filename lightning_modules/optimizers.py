"""Build a module's optimizer, including torch's Muon, which cannot train a whole model alone."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.cli import OptimizerCallable
from torch.optim import AdamW, Muon, Optimizer

from .errors import ModelError

Groups = list[dict[str, Any]]


def build_optimizer(build: OptimizerCallable, groups: Groups) -> Optimizer:
    """`build` on groups with roles. Where torch's Muon refuses some, AdamW trains them."""
    try:
        return build([dict(group) for group in groups])
    except ValueError as error:  # how every optimizer refuses a setting or a parameter
        matrices, others = _part(groups, for_muon=True), _part(groups, for_muon=False)
        with suppress(ValueError):
            if isinstance(muon := build(matrices), Muon):
                return MuonWithAdamW(muon, others)
        raise ModelError(str(error)) from error


def _part(groups: Groups, *, for_muon: bool) -> Groups:
    def kept(group: dict[str, Any]) -> list[torch.Tensor]:
        return [
            p for p in group["params"] if (group["role"] == "hidden" and p.ndim == 2) == for_muon
        ]

    return [group | {"params": kept(group)} for group in groups if kept(group)]


class MuonWithAdamW(Optimizer):
    """torch's Muon, and torch's AdamW for the `others`, as one optimizer with one state.

    AdamW takes Muon's rate and decay, and its momentum as the first beta.
    """

    def __init__(self, muon: Muon, others: Groups) -> None:
        lr, decay, momentum = (muon.defaults[name] for name in ("lr", "weight_decay", "momentum"))
        adamw = AdamW(others, lr, betas=(momentum, 0.95), weight_decay=decay)
        super().__init__([*muon.param_groups, *adamw.param_groups], {"lr": lr})
        cut = len(muon.param_groups)
        self._parts = ((muon, slice(cut)), (adamw, slice(cut, None)))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        with torch.enable_grad():
            loss = closure() if closure else None
        for part, groups in self._parts:  # loading a state replaces both of these
            part.param_groups, part.state = self.param_groups[groups], self.state
            part.step()
        return loss
