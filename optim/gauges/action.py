"""What a kind of gauge must say about itself. `kinds/` has one file for each."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ..rule import State
from .member import Member, Tensors
from .scaling import Paths, Scaling

if TYPE_CHECKING:
    from ..discovery.gradient import Gradient
    from ..step import Step
    from .gauge import Gauge

Kind = Literal["logit_shift", "rescale", "norm_scale", "rotation", "rope_rotation"]


class Position(NamedTuple):
    """Where a gauge stands, on weights from which those of earlier stages have been removed."""

    action: "Action"
    weights: list[Tensor]
    mode: Tensor  # NaN for a dead channel; empty for a gauge that has no mode


@dataclass(frozen=True, eq=False)
class Action(ABC):
    """How a group acts on a list of tensors: a gauge with its parameters left out.

    A *generator* is a tensor of coordinates along the orbit: an element of the Lie algebra. A
    gauge's `state` holds [n, ...] tensors, which are updated in place and saved with the optimizer,
    but for those whose names start with `_`.

    Attributes:
        kind: Its name.
        stage: Gauges reach their canonical points in rising order of this.
        is_last: Whether its channels are the model's output, which no layer can read.
        optional: The entries that its state has only where they are needed.
        members: The tensors that it moves.
    """

    kind: ClassVar[Kind]
    stage: ClassVar[int]
    is_last: ClassVar[bool] = False
    optional: ClassVar[frozenset[str]] = frozenset()
    members: tuple[Member, ...]

    @property
    def form(self) -> Hashable:
        """What two actions must share for their gauges to be computed as one batch."""
        return type(self), *(getattr(self, field.name) for field in fields(self))

    # The group

    @abstractmethod
    def flow_(self, weights: Tensors, generator: Tensor) -> None:
        """Apply the group element `exp(generator)`."""

    @abstractmethod
    def vertical(self, weights: Tensors, grads: Tensors) -> Tensor:
        """The gradient with respect to the generator: zero for a loss that has the symmetry."""

    @abstractmethod
    def vertical_noise_scale(self, weights: Tensors, grads: Tensors) -> Tensor:
        """The size, [n], that `vertical` would have if its terms had random signs."""

    @abstractmethod
    def random(self, weights: Tensors, spread: float, rng: torch.Generator | None) -> Tensor:
        """A generator whose scales and shifts reach `spread`; rotations go anywhere."""

    @abstractmethod
    def dimension(self, weights: Tensors) -> int:
        """The dimension of the orbit."""

    def residual(self, weights: Tensors, grads: Tensors) -> Tensor:
        """How far the loss is from symmetric, [n]: round-off if it is, about 1 if it is not."""
        size = self.vertical(weights, grads).flatten(1).norm(dim=1)
        scale = self.vertical_noise_scale(weights, grads)
        return size / scale.clamp_min(torch.finfo(size.dtype).tiny)

    @property
    def producers(self) -> tuple[Member, ...]:
        """The members that write its channels, if gauges of its kind can form a chain."""
        return ()

    @property
    def consumers(self) -> tuple[Member, ...]:
        """The members that read them."""
        return ()

    def can_share_channels(self, other: "Action") -> bool:
        """Whether its frame still serves if `other` moves the very same channels."""
        return True

    # Discovery

    @classmethod
    def propose(cls, gradient: "Gradient") -> Iterator["Gauge"]:
        """Candidates that one gradient suggests, the preferred ones first. Each is then tried."""
        return iter(())

    @classmethod
    def calibrate(cls, gauges: Sequence["Gauge"], gain_size: float | None) -> Sequence["Gauge"]:
        """A model's gauges of this kind, with whatever they must read from its actual weights."""
        return gauges

    def describe(self) -> str:
        """What was read that way, if a user should know."""
        return ""

    # The canonical point: each method is called on every gauge before the next one is

    def centre_(self, weights: Tensors) -> None:  # noqa: B027
        """Make the part of the move that is no scaling, and on which the scalings depend."""

    def anchor_forward(self, scaling: Scaling, state: State) -> None:  # noqa: B027
        """Fix the scale of each channel from what writes it. Gauges come from input to output."""

    def anchor_backward(self, scaling: Scaling, state: State) -> None:  # noqa: B027
        """Fix the others from what reads them. Gauges come from output to input."""

    def balance(self, scaling: Scaling, state: State) -> None:  # noqa: B027
        """Move from the anchored point, which is canonical already, to a better scaled one."""

    def orient_(self, weights: Tensors) -> None:  # noqa: B027
        """Make the rest of the move: one that changes no length, and that a step does without."""

    # An optimizer's three phases

    @abstractmethod
    def start(self, weights: Tensors) -> State:
        """Its state, with no frame yet. An entry `frame`, if any, is its `log c` in a `Scaling`."""

    def coordinates(self, member: Member) -> dict[str, str]:
        """How it changes the coordinates of a member's moments: entries of its state, by key.

        `state.py` can undo `scale<axis>^<power>` and `basis<axis>`, and refuses any other key.
        """
        return {}

    def refresh_(  # noqa: B027
        self, weights: Tensors, state: State, moments: Sequence[tuple[Member, Tensor, int]]
    ) -> None:
        """Renew its state from the weights in the frame, and carry `(member, moment, power)` on."""

    def derive_(self, state: State) -> None:  # noqa: B027
        """Compute the `_` entries of its state, after a refresh or a resume."""

    def blurs_gradients(self, weights: Tensors) -> bool:
        """Whether, at these canonical weights, round-off along its orbit rivals other gradients."""
        return False

    def enter_(self, step: "Step", state: State) -> None:  # noqa: B027
        """Turn the gradients into those that the base rule is to see."""

    def leave_(self, step: "Step", state: State) -> None:  # noqa: B027
        """Turn the base rule's updates back."""

    def project_(self, step: "Step", state: State) -> None:  # noqa: B027
        """Remove the vertical part of the updates, for a gauge that has no mode to hold."""

    def invariant_squares(self, member: Member, squares: Tensor) -> Tensor:
        """Squares averaged over the channels that it mixes, for a rule that commutes with it."""
        return squares

    @property
    def needs_updates(self) -> bool:
        """Whether it has a `leave_` or a `project_`. If none has, the rule steps in place."""
        return False

    def trace_forward_(self, paths: Paths) -> None:  # noqa: B027
        """Take what `mode` and `hold_` need of the weights. Gauges come from input to output."""

    def mode(self, paths: Paths) -> Tensor:
        """Where on the orbit the weights are. Gauges come from output to input."""
        return torch.empty(0)

    def hold_(self, paths: Paths, state: State) -> None:  # noqa: B027
        """Return to `state["mode"]`, on the way out of the frame. The order is that of `mode`."""

    def record_(self, paths: Paths, state: State) -> None:
        """Make the present mode the one to hold."""
        if (mode := self.mode(paths)).numel():
            state["mode"] = mode

    # Measurements

    def alive(self, canonical: Tensors) -> Tensor | bool:
        """Which entries of its mode belong to channels that still matter."""
        return True

    def origin(self, start: Position) -> list[Tensor]:
        """What `drift` needs of the first position."""
        return [start.mode]

    def drift(self, origin: Tensors, now: Position) -> Tensor:
        """How far each coordinate along the orbit has moved; NaN where that has no meaning."""
        return now.mode - origin[0].to(now.mode)

    @abstractmethod
    def leak(self, before: Position, after: Position) -> tuple[Tensor, Tensor]:
        """The squared lengths of an update's vertical part, and of all of it."""

    def changes(self, before: Position, after: Position) -> list[Tensor]:
        return [new - old for old, new in zip(before.weights, after.weights, strict=True)]

    def squared_length(self, tensors: Tensors) -> Tensor:
        return torch.stack([tensors[m.slot].square().sum() for m in self.members]).sum()


# A unit or head is dead once its size is below this share of the largest in its layer. It then adds
# under a millionth as much to the output, and decay leaves its place on the orbit to round-off.
DEAD_SHARE = 1e-3
SMALLEST_LAYER = 1e-2  # a smaller largest unit counts as this large, so that a whole layer can die


def is_alive(sizes: Tensor) -> Tensor:
    """For the sizes of units or heads, [n, units]."""
    return sizes > DEAD_SHARE * sizes.amax(1, keepdim=True).clamp_min(SMALLEST_LAYER)


def uniform(shape: Sequence[int], like: Tensor, rng: torch.Generator | None) -> Tensor:
    """Uniform on [-1, 1], drawn on the CPU so that a seed means the same on every device."""
    return (2 * torch.rand(*shape, generator=rng, dtype=torch.float64) - 1).to(like)
