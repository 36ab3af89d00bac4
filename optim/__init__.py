"""Gauges, their discovery, and the optimizers that respect them. Needs torch alone."""

from .adam import DDCAdam
from .alignment import align
from .balancing import balanced_weights
from .canonical import canonical_weights
from .ddc import DDC
from .discovery import find_gauges, verify_gauges
from .errors import GaugeError, GaugeWarning
from .gauges import KINDS, Gauge, Gauges, Kind
from .groups import param_groups
from .kron_muon import DDCKronMuon
from .muon import DDCMuon
from .rule import Rule
from .schedules import WarmupDecay
from .shampoo import DDCShampoo

__all__ = [
    "DDC",
    "KINDS",
    "DDCAdam",
    "DDCKronMuon",
    "DDCMuon",
    "DDCShampoo",
    "Gauge",
    "GaugeError",
    "GaugeWarning",
    "Gauges",
    "Kind",
    "Rule",
    "WarmupDecay",
    "align",
    "balanced_weights",
    "canonical_weights",
    "find_gauges",
    "param_groups",
    "verify_gauges",
]
