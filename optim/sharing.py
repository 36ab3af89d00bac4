"""Divide work on stacks of matrices among the ranks, each of which holds all of the inputs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Pending:
    """A result that is still on its way from the other ranks."""

    wait: Callable[[], Tensor]


def then(result: Tensor | Pending, function: Callable[[Tensor], Tensor]) -> Tensor | Pending:
    """`function` of a result: now, or once it has arrived."""
    if isinstance(result, Pending):
        return Pending(lambda: function(result.wait()))
    return function(result)


def arrived(result: Tensor | Pending) -> Tensor:
    return result.wait() if isinstance(result, Pending) else result


class _Turn(threading.local):
    """The rank that takes the next matrix; None while no work is shared."""

    rank: int | None = None


_turn = _Turn()


@contextmanager
def sharing() -> Iterator[None]:
    """Within this context, every rank must make the same calls of `shared`."""
    _turn.rank = 0
    try:
        yield
    finally:
        _turn.rank = None


def shared(function: Callable[..., Tensor], *stacks: Tensor) -> Tensor | Pending:
    """`function` of some [n, ...] tensors, shaped like the first, of which each rank does a part.

    A part is sent once, by the rank that computed it, so all ranks end with the same bits. The
    caller can begin its next work meanwhile. Parts that do not divide evenly go round the ranks.
    """
    if _turn.rank is None:
        return function(*stacks)
    ranks, count = dist.get_world_size(), len(stacks[0])
    owners = [(_turn.rank + index) % ranks for index in range(min(count, ranks))]
    _turn.rank = (_turn.rank + count) % ranks
    result = torch.empty_like(stacks[0], memory_format=torch.contiguous_format)
    parts = [stack.tensor_split(len(owners)) for stack in (result, *stacks)]
    for owner, target, *inputs in zip(owners, *parts, strict=True):
        if owner == dist.get_rank():
            target.copy_(function(*inputs))
    transfers: list[Any] = [
        dist.broadcast(target, owner, async_op=True)
        for owner, target in zip(owners, parts[0], strict=True)
    ]

    def wait() -> Tensor:
        for transfer in transfers:
            transfer.wait()
        return result

    return Pending(wait)
