"""Run someone's model for a measurement, and leave no trace of it."""

from .operations import Precision
from .run import call, isolated, standard_modes, unwrap

__all__ = ["Precision", "call", "isolated", "standard_modes", "unwrap"]
