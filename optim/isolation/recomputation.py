"""Switch off what would compute with a model's real weights in place of their stand-ins.

Activation checkpointing runs a block again during the backward pass, when the stand-ins are gone.
`parametrize.cached` reuses a weight that was computed before they came.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch.utils.checkpoint
from torch import Tensor
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

from ..errors import GaugeError

# Models import `checkpoint` by name, so what it calls is replaced. The generator that drives its
# non-reentrant form has the first name in older versions of torch, and the second in newer ones.
_GENERATORS = (
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",
)
_USERS = ("torch.utils.checkpoint", "torch.distributed._composable.checkpoint_activation")


@contextmanager
def without_recomputation() -> Iterator[None]:
    """Within, `checkpoint(function, *args)` is `function(*args)`, and no weight is cached."""
    replacements: list[tuple[object, str, object]] = [
        (torch.utils.checkpoint, "CheckpointFunction", SimpleNamespace(apply=_call_directly)),
        (parametrize, "_cache", {}),
        (parametrize, "_cache_enabled", 0),
    ]
    for user in filter(None, map(sys.modules.get, _USERS)):
        replacements += [(user, name, _do_nothing) for name in _GENERATORS if hasattr(user, name)]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def refuse_recomputation(output: Any) -> None:
    """Raise if the graph holds another library's checkpoint, whose gradient would be wrong."""
    pending = [leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if "checkpoint" in (name := type(node).__name__).lower():
            raise GaugeError(
                f"The model recomputes activations through its own {name.removesuffix('Backward')}"
                ", which cannot be measured. Use torch.utils.checkpoint, or switch it off."
            )
        seen.add(node)
        pending.extend(parent for parent, _ in node.next_functions)


def _call_directly(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


def _do_nothing(*_: Any, **__: Any) -> Iterator[None]:
    yield
