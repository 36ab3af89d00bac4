"""Figures from tensors. Each function returns a matplotlib `Figure` and writes nothing."""

from .ablation import ablation_map
from .attention import attention_heads
from .clock import neuron_maps, singular_vectors, spectra
from .coefficient import coefficient_history, is_loss
from .comparison import comparison
from .curves import training_curves
from .fisher import layer_profiles, spectral_density
from .latent import angle_history, prototype_ring
from .orders import order_scans, order_table
from .ordinal import distance_effect, number_line
from .spread import search_profile, spread_over_seeds
from .style import save, write

__all__ = [
    "ablation_map",
    "angle_history",
    "attention_heads",
    "coefficient_history",
    "comparison",
    "distance_effect",
    "is_loss",
    "layer_profiles",
    "neuron_maps",
    "number_line",
    "order_scans",
    "order_table",
    "prototype_ring",
    "save",
    "search_profile",
    "singular_vectors",
    "spectra",
    "spectral_density",
    "spread_over_seeds",
    "training_curves",
    "write",
]
