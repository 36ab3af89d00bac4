"""The five kinds of gauge: what each does to weights, and how to state one by hand."""

from .action import Action, Kind
from .block import Block, Cut
from .declare import inputs, logit_shift, norm_scale, outputs, rescale, rope_rotation, rotation
from .gauge import KINDS, Gauge, Gauges
from .heads import RopeRotation, Rotation
from .scale import NormScale, Rescale, Scale
from .shift import LogitShift

__all__ = [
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
