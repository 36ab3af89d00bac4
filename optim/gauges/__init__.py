"""Gauges: what each kind does to weights, and how to state one by hand."""

from .action import Action, Kind
from .block import Block, Cut, inputs, outputs
from .gauge import KINDS, Gauge, Gauges
from .kinds.logit_shift import LogitShift, logit_shift
from .kinds.norm_scale import NormScale, norm_scale
from .kinds.rescale import Rescale, rescale
from .kinds.rope_rotation import RopeRotation, rope_rotation
from .kinds.rotation import Rotation, rotation
from .kinds.scale import Scale

# What discovery looks for. Of two gauges that clash it keeps the earlier, whose group is larger.
ACTIONS: tuple[type[Action], ...] = (LogitShift, Rotation, RopeRotation, NormScale, Rescale)

__all__ = [
    "ACTIONS",
    "KINDS",
    "Action",
    "Block",
    "Cut",
    "Gauge",
    "Gauges",
    "Kind",
    "LogitShift",
    "NormScale",
    "Rescale",
    "RopeRotation",
    "Rotation",
    "Scale",
    "inputs",
    "logit_shift",
    "norm_scale",
    "outputs",
    "rescale",
    "rope_rotation",
    "rotation",
]
