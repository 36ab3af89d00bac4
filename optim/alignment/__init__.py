"""Move one model along its symmetries, until it lies as near as it can to another."""

from .nearest import align

__all__ = ["align"]
