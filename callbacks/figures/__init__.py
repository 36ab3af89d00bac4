"""Figures from tensors. Each function returns a matplotlib `Figure` and writes nothing."""

from .clock import neuron_maps, singular_vectors, spectra
from .curves import training_curves
from .style import save

__all__ = ["neuron_maps", "save", "singular_vectors", "spectra", "training_curves"]
