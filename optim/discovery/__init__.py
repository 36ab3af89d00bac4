"""Find a model's gauges from one gradient, and confirm each by trying it."""

from .find import find_gauges, verify_gauges

__all__ = ["find_gauges", "verify_gauges"]
