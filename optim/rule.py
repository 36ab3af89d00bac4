"""A base rule: the optimizer that `DDC` lifts, written as if there were no gauges."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from .sharing import Pending, arrived, then

State = dict[str, Tensor]
Settings = dict[str, Any]  # a parameter group, whose `lr` is a tensor
Pool = Callable[[Tensor], Tensor]


def unpooled(square: Tensor) -> Tensor:
    return square


class Rule(ABC):
    """A function from gradients to directions. All that it remembers is in the `state` passed in.

    Tensors have a leading axis of `n` like parameters, and are in the frame of the gauges.

    Attributes:
        moments: Its running means that are shaped like the gradient, each with the power of the
            gradient that it averages, 1 or 2. They start at zero, and follow the frame.
        commutes_with: The kinds of gauge whose action it commutes with as it is.
        takes_lists: Whether its `step_` is faster on a list of tensors than on their stack.
        early_refreshes: How many of the first steps call `refresh_`, besides the frame's refreshes.
    """

    moments: ClassVar[Mapping[str, int]] = {}
    commutes_with: ClassVar[frozenset[str]] = frozenset()
    takes_lists: ClassVar[bool] = False
    early_refreshes: ClassVar[int] = 1

    @abstractmethod
    def direction(
        self, grad: Tensor, state: State, settings: Settings, step: Tensor, pool: Pool
    ) -> Tensor | Pending:
        """The direction of descent, as a new tensor, with no decision on any tensor's values.

        A rule that divides its work among the ranks returns what `sharing.shared` gave it.

        Args:
            grad: To be left as it is.
            state: To be updated in place.
            settings: The parameter group.
            step: The number of this step, from 1.
            pool: Averages squares over the coordinates that the frame cannot tell apart. Apply it
                to every square that is to divide a coordinate.
        """

    def rate(self, settings: Settings) -> Tensor:
        return settings["lr"]

    def decay_(self, weights: Tensor, settings: Settings) -> None:
        """Decoupled weight decay. It must be linear, or it would depend on the frame's basis."""
        if decay := settings.get("weight_decay"):
            weights.mul_(1 - self.rate(settings) * decay)

    def start(self, like: Tensor, settings: Settings) -> State:
        """Its state besides the `moments`, for gradients shaped `like`."""
        return {}

    def refresh_(  # noqa: B027
        self, grad: Callable[[], Tensor], state: State, settings: Settings
    ) -> Sequence[Tensor | Pending] | None:
        """Do the work that is due only at a refresh. `grad()` is the coming step's gradient.

        It may return shared work that is to have arrived before that step.
        """

    def update(
        self, grad: Tensor, state: State, settings: Settings, step: Tensor, pool: Pool
    ) -> Tensor | Pending:
        """What to add to the weights."""
        direction = self.direction(grad, state, settings, step, pool)
        return then(direction, lambda found: found.mul_(-self.rate(settings)))

    def step_(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[State],
        settings: Settings,
        step: Tensor,
    ) -> None:
        """Decay and update weights whose updates no gauge needs to see."""
        pending = []
        for weight, grad, state in zip(weights, grads, states, strict=True):
            self.decay_(weight, settings)
            pending.append(then(self.update(grad, state, settings, step, unpooled), weight.add_))
        for result in pending:
            arrived(result)


def adam_direction(
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    settings: Settings,
    step: Tensor,
    pool: Pool = unpooled,
) -> Tensor:
    """`m / (sqrt(v) + eps)`, without the two moments' bias towards zero. It updates them."""
    beta1, beta2 = settings.get("betas", (0.9, 0.999))
    first.lerp_(grad, 1 - beta1)
    second.lerp_(pool(grad * grad), 1 - beta2)
    root = (second / (1 - beta2**step)).sqrt_().add_(settings.get("eps", 1e-8))
    return first.div(root.mul_(1 - beta1**step))
