"""The paper's other steps, and other ways to treat a head. None is on the default path."""

from dataclasses import fields

from ..gauges import Action
from .head_moments import BodyFrameTopK, HeadMatrix, HeadScalar
from .log_norm import LogNormNormScale, LogNormRescale

# By the kind that each stands in for, and the option's value that asks for it.
_VARIANTS: dict[tuple[str, str], type[Action]] = {
    (kind.kind, value): kind
    for value, kind in [
        ("body_frame_topk", BodyFrameTopK),
        ("head_matrix", HeadMatrix),
        ("head_scalar", HeadScalar),
        ("log_norm", LogNormNormScale),
        ("log_norm", LogNormRescale),
    ]
}


def variant(action: Action, *choices: str) -> Action:
    """The same action, stepped as one of the options' values asks, if any concerns it."""
    for choice in choices:
        if kind := _VARIANTS.get((action.kind, choice)):
            return kind(**{field.name: getattr(action, field.name) for field in fields(kind)})
    return action
