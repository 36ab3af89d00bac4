"""The optimizer that joins gauges to a base rule."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from .errors import GaugeError, GaugeWarning
from .gauges import Gauge
from .layout import Stack, check_compatible, stacks
from .memory import Memory, history
from .moments import Construction, Coordinates, Settings, State, adam_
from .step import Options, ScaleStep, Step, Vertical


class DDC(Optimizer):
    """A base rule, run at the canonical point of the weights' orbit and kept from moving along it.

    A subclass supplies the rule by overriding `descend_`.

    Args:
        params: Parameters or parameter groups.
        gauges: The symmetries to respect, usually from `find_gauges`; `[]` gives the plain base
            optimizer. They can also be assigned to `optimizer.gauges` before the first step.
        defaults: The base rule's settings.
        rotation: How Adam's second moment is made to commute with the rotations of a head.
        scale_step: `fold` steps the folded, balanced weights; `log_norm` is the paper's step.
        vertical: `frozen` holds the modes. `sgd` and `adam` descend along the orbits too, for a
            loss that breaks a gauge.
        refresh_every: Steps between eigendecompositions, the only steps that wait for the device.
        max_grad_norm: Clip the gradient to this norm, measured in the frame. Clipping the raw
            gradient would depend on the point of the orbit.
        tolerance: Warn when a frozen gauge's gradient cancels no better than this. The default is
            above what bfloat16 round-off leaves.
        share_work: Under DDP, have the ranks divide Muon's and Shampoo's matrix functions among
            them. Every rank of the default process group must then step the same model.
    """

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
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise GaugeError(f"max_grad_norm must be positive, not {max_grad_norm}.")
        self.options = Options(rotation, scale_step, vertical, refresh_every)
        self.max_grad_norm = max_grad_norm
        self.tolerance = tolerance
        self.share_work = share_work
        self._warned = False
        super().__init__(params, defaults)
        self.gauges = gauges

    def descend_(
        self,
        target: Tensor,
        grad: Tensor,
        state: State,
        settings: Settings,
        step: int,
        heads: Sequence[Coordinates],
    ) -> Tensor:
        """The base rule: take its step, without decay, off `target`, and return that.

        Args:
            target: The weights, or zeros where the step has yet to be projected.
            grad: Gradients of `n` like tensors in the frame, [n, ...]. To be left as they are.
            state: The rule's own [n, ...] tensors, to be updated in place.
            settings: The parameter group.
            step: The number of this step, from 1.
            heads: Coordinates for a rule that does not commute with rotations by itself.
        """
        return adam_(target, grad, state, settings, step, heads)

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
        self._forget_layout()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for name in ("lr", "eps", "weight_decay"):
            check_range(name, group[name], 0)
        for beta in group["betas"]:
            check_range("betas", beta, 0, 1)
        _refuse_unsupported(group["params"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Take one step, after running `closure` if there is one. Returns the closure's loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False):
            self._step()
        return loss

    def _step(self) -> None:
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        layout = self._current_layout(groups)
        for parameter in groups:
            if parameter.grad is not None:
                self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1

        steps = (self._begin(stack, memory, groups) for stack, memory in layout)
        if self.max_grad_norm is not None and layout:
            steps = list(steps)
            norm = torch.nn.utils.get_total_norm([grad for step in steps for grad in step.grads])
            factor = (self.max_grad_norm / (norm + 1e-6)).clamp_max(1)
            for step in steps:
                step.clip_(factor)
        for step in steps:
            step.finish(self.descend_)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore a state, keeping its dtypes: torch would cast it all to the parameters' dtype."""
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                if index in state_dict["state"]:
                    self.state[parameter] = deepcopy(state_dict["state"][index])

    def __getstate__(self) -> dict[str, Any]:
        names = ("options", "max_grad_norm", "tolerance", "share_work", "_warned", "_gauges")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_layout()

    def _forget_layout(self) -> None:
        self._layout: list[tuple[Stack, Memory]] = []
        self._layout_for: list[object] | None = None
        self._suspects: dict[int, bool] = {}

    def _current_layout(self, groups: dict[Tensor, Settings]) -> list[tuple[Stack, Memory]]:
        """The stacks that have gradients, laid out anew only when that set changes."""
        if self._gauges is None:
            raise GaugeError(
                f"{type(self).__name__} was never given gauges. Pass find_gauges(model, "
                "example_input), or [] for the plain base optimizer."
            )
        status: list[object] = [
            (p.grad is None, p.requires_grad, p.device, p.dtype) for p in groups
        ]
        if status != self._layout_for:
            _refuse_unsupported(groups)
            free = [g for g in self._gauges if all(b.parameter.requires_grad for b in g.blocks)]
            found = stacks(
                groups, free, lambda p: (id(groups[p]), p.grad is None, history(self.state, p))
            )
            self._layout = [
                (stack, Memory(stack, self.state))
                for stack in found
                if any(slot[0].parameter.grad is not None for slot in stack.slots)
            ]
            self._layout_for = status
        return self._layout

    def _begin(self, stack: Stack, memory: Memory, groups: dict[Tensor, Settings]) -> Step:
        firsts = [slot[0].parameter for slot in stack.slots]
        counts = [self.state[parameter].get("step", 0) for parameter in firsts]
        step = Step(stack, memory, [groups[p] for p in firsts], counts, self.options)
        for action, residuals in step.residuals.items():
            state, residual = memory[action], float(residuals.max())
            # One reading can be round-off, as where a symmetric start cancels the first gradient.
            suspect = self._suspects.pop(id(state), False)
            if residual > self.tolerance:
                self._suspects[id(state)] = True
            if not self._warned and suspect and residual > self.tolerance:
                self._warned = True
                warnings.warn(
                    f"At step {max(counts)} the loss is not constant along a {action.kind} gauge "
                    f"(residual {residual:.2g}), which vertical='frozen' holds still. If the loss "
                    "has a penalty such as L1 or a z-loss, use vertical='adam' or leave that gauge "
                    "out. Otherwise the gradient has sunk into round-off.",
                    GaugeWarning,
                    stacklevel=2,
                )
        return step


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise GaugeError(f"{name} must be one of {tuple(choices)}, not {value!r}.")


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not low <= value < high:
        limit = f" and below {high}" if high < math.inf else ""
        raise GaugeError(f"{name} must be at least {low}{limit}, not {value}.")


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
