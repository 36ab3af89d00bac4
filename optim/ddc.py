"""The optimizer that joins gauges to a base rule."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import is_
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from .errors import GaugeError
from .gauges import Gauge
from .layout import check_compatible
from .migration import adopt, adopt_group
from .plan import Construction, Options, ParamGroup, Plan, ScaleStep, Vertical
from .ranks import check_ranks_agree
from .rule import Rule, Settings
from .sharing import sharing


class DDC(Optimizer):
    """A base rule, run at the canonical point of the weights' orbit and kept from moving along it.

    A subclass sets `rule`, or overrides `rule_for` to give each parameter group its own.

    Args:
        params: Parameters or parameter groups.
        gauges: The symmetries to respect, usually from `find_gauges`; `[]` gives the plain base
            optimizer. They can also be assigned to `optimizer.gauges`, at any time.
        defaults: The base rule's settings.
        rotation: How Adam's second moment is made to commute with the rotations of a head.
        scale_step: `fold` steps the folded, balanced weights; `log_norm` is the paper's step.
        vertical: `frozen` holds the modes. `sgd` and `adam` descend along the orbits too, for a
            loss that breaks a gauge.
        refresh_every: Steps between refreshes of the frame, which alone wait for the device.
        max_grad_norm: Clip the gradient to this norm, measured in the frame. Clipping the raw
            gradient would depend on the point of the orbit.
        tolerance: Warn when a frozen gauge's gradient cancels no better than this. The default is
            above what bfloat16 round-off leaves.
        share_work: Under DDP, have the ranks divide the matrix rules and the refreshes.
            Every rank of the default process group must then step the same model.
    """

    rule: ClassVar[Rule]

    def __init__(
        self,
        params: ParamsT,
        gauges: Sequence[Gauge] | None,
        defaults: Settings,
        *,
        rotation: Construction = "body_frame",
        scale_step: ScaleStep = "fold",
        vertical: Vertical = "frozen",
        refresh_every: int = 10,
        max_grad_norm: float | None = None,
        tolerance: float = 0.05,
        share_work: bool = False,
    ) -> None:
        check_choice("rotation", rotation, get_args(Construction))
        check_choice("scale_step", scale_step, get_args(ScaleStep))
        check_choice("vertical", vertical, get_args(Vertical))
        check_range("refresh_every", refresh_every, 1)
        if max_grad_norm is not None:
            check_positive("max_grad_norm", max_grad_norm)
        self.options = Options(rotation, scale_step, vertical, refresh_every)
        self.max_grad_norm = max_grad_norm
        self.tolerance = tolerance
        self.share_work = share_work
        if old := [name for name in ("descend_", "whiten") if hasattr(self, name)]:
            raise GaugeError(f"{type(self).__name__} defines {old[0]}; give it a `Rule` instead.")
        self._warned = False
        super().__init__(params, defaults)
        self.gauges = gauges

    def rule_for(self, group: ParamGroup) -> Rule:
        if not hasattr(self, "rule"):
            raise GaugeError(f"{type(self).__name__} needs a `Rule` as its attribute `rule`.")
        return self.rule

    @property
    def gauges(self) -> Sequence[Gauge] | None:
        return self._gauges

    @gauges.setter
    def gauges(self, gauges: Iterable[Gauge] | None) -> None:
        if gauges is not None:
            gauges = gauges if isinstance(gauges, Sequence) else list(gauges)
            mine = {parameter for group in self.param_groups for parameter in group["params"]}
            for gauge in gauges:
                if not isinstance(gauge, Gauge):
                    raise GaugeError(f"Expected gauges from find_gauges, but got {gauge!r}.")
                if any(block.parameter not in mine for block in gauge.blocks):
                    raise GaugeError(
                        f"{gauge} moves a parameter that this optimizer does not hold. "
                        "Find the gauges on the very model that is being trained."
                    )
            check_compatible(gauges)
        self._gauges = gauges
        self._forget_plan()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for name in ("lr", "eps", "weight_decay"):
            check_range(name, group.get(name, 0), 0)
        for beta in group.get("betas", ()):
            check_range("betas", beta, 0, 1)
        _refuse_unsupported(group["params"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Take one step, after running `closure` if there is one. Returns the closure's loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        plan, device_type, max_grad_norm = self._prepare_eagerly(self)
        with torch.autocast(device_type, enabled=False), self._sharing():
            plan.step(max_grad_norm)
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore a state of this optimizer under any gauges, or one of `torch.optim.AdamW`.

        It keeps the state's precision, which torch would lower to that of the parameters.
        """
        groups = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise GaugeError(f"The state has groups of {sizes[0]} parameters, not of {sizes[1]}.")
        groups = list(map(adopt_group, groups, self.param_groups))
        entries = {
            parameter: adopt(state_dict["state"][index], parameter, group, self.rule_for(group))
            for group, own in zip(groups, self.param_groups, strict=True)
            for index, parameter in zip(group["params"], own["params"], strict=True)
            if index in state_dict["state"]
        }
        super().load_state_dict({**state_dict, "param_groups": groups, "state": {}})
        self.state.update(entries)

    def __getstate__(self) -> dict[str, Any]:
        names = ("options", "max_grad_norm", "tolerance", "share_work", "_warned", "_gauges")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_plan()

    def _forget_plan(self) -> None:
        self._plan: Plan | None = None
        self._assumed: list[object] = []
        self._entries: list[object] = []
        # Under `torch.compile` only the step is traced. As a decorator this would slow the import.
        self._prepare_eagerly: Callable[..., Any] = torch.compiler.disable(DDC._prepare)

    def _prepare(self) -> tuple[Plan, str, float | None]:
        """Set up if anything has changed, count the step, and refresh if that is due."""
        if self._gauges is None:
            raise GaugeError(
                f"{type(self).__name__} was never given gauges. Pass find_gauges(model, "
                "example_input), or [] for the plain base optimizer."
            )
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        assumed: list[object] = [self.options, self.share_work, *map(id, self.param_groups)]
        assumed += [(id(p), p.grad is None, p.requires_grad, p.device, p.dtype) for p in groups]
        entries = self._listed_entries()
        untouched = len(entries) == len(self._entries) and all(map(is_, entries, self._entries))
        device_type = next(iter(groups)).device.type
        with torch.no_grad(), torch.autocast(device_type, enabled=False), self._sharing():
            if self._plan is None or assumed != self._assumed or not untouched:
                del entries  # the old tensors are freed as their stacks are rebuilt
                self._forget_plan()
                _refuse_unsupported(groups)
                if self.share_work:
                    check_ranks_agree(self._gauges, list(groups))
                self._plan = Plan(groups, self._gauges, self.rule_for, self.state, self.options)
            for parameter in groups:
                if parameter.grad is not None:
                    self.state[parameter]["step"] += 1
            self._assumed, self._entries = assumed, self._listed_entries()
            tolerance = math.inf if self._warned else self.tolerance
            self._warned |= self._plan.refresh(self.max_grad_norm, tolerance)
        return self._plan, device_type, self.max_grad_norm

    def _sharing(self) -> AbstractContextManager[None]:
        return sharing() if self.share_work else nullcontext()

    def _listed_entries(self) -> list[object]:
        return [value for entries in self.state.values() for value in entries.values()]


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise GaugeError(f"{name} must be one of {tuple(choices)}, not {value!r}.")


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not low <= value < high:
        limit = f" and below {high}" if high < math.inf else ""
        raise GaugeError(f"{name} must be at least {low}{limit}, not {value}.")


def check_positive(name: str, value: float) -> None:
    if not value > 0:
        raise GaugeError(f"{name} must be positive, not {value}.")


def _refuse_unsupported(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        # DTensor (FSDP2, tensor parallelism), FSDP1 in both of its modes, and DeepSpeed ZeRO-3.
        marks = ("placements", "_is_flat_param", "_fsdp_flattened", "ds_tensor")
        if any(hasattr(parameter, mark) for mark in marks):
            raise GaugeError(
                "DDC optimizers need whole parameters, but these are sharded. Use DDP."
            )
        if parameter.is_complex() or (parameter.grad is not None and parameter.grad.is_sparse):
            raise GaugeError("DDC optimizers take neither complex parameters nor sparse gradients.")
