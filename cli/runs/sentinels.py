"""Optimizers whose defaults are placeholders, as HeavyBall's `palm: bool = use_default` is."""

from collections.abc import Iterator
from inspect import signature

from jsonargparse import _typehints
from torch.optim import Optimizer


def hide_sentinel_defaults() -> bool:
    """Take such arguments out of every imported optimizer's signature, and say if there were any.

    jsonargparse would check the placeholder against the annotation, and could not write it to a
    config. The argument keeps its default, and can still be set through `dict_kwargs`.
    """
    hidden = False
    for kind in _subclasses(Optimizer):
        found = signature(kind.__init__)
        kept = [p for p in found.parameters.values() if type(p.default) is not object]
        if len(kept) < len(found.parameters):
            vars(kind.__init__)["__signature__"], hidden = found.replace(parameters=kept), True
    if hidden:  # newer versions remember each class's arguments, and have no public way to forget
        vars(_typehints).get("_cached_class_parsers", {}).clear()
    return hidden


def _subclasses(base: type) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)
