"""Figures from tensors. Each function returns a matplotlib `Figure` and writes nothing."""

from .ablation import ablation_map
from .clock import neuron_maps, singular_vectors, spectra
from .curves import training_curves
from .latent import angle_history, prototype_ring
from .ordinal import distance_effect, number_line
from .style import save

__all__ = [
    "ablation_map",
    "angle_history",
    "distance_effect",
    "neuron_maps",
    "number_line",
    "prototype_ring",
    "save",
    "singular_vectors",
    "spectra",
    "training_curves",
]
