"""Lightning callbacks that measure geometry. They work on any LightningModule."""

from .ablation import RowAblation
from .coefficient import LearningCoefficient
from .drift import GaugeDrift
from .errors import MeasurementError, MeasurementWarning
from .fisher import FisherSpectrum
from .latent import LatentGeometry
from .measures.coefficient import learning_coefficient
from .measures.fisher import fisher_density, fisher_spectrum
from .measures.layers import layer_spectra
from .measures.representations import FiniteGroup
from .measures.scan import singular_orders
from .ordinal import OrdinalGeometry
from .scheduled import ScheduledCallback
from .scramble import Scramble
from .sparsity import SpectralSparsity

__all__ = [
    "FiniteGroup",
    "FisherSpectrum",
    "GaugeDrift",
    "LatentGeometry",
    "LearningCoefficient",
    "MeasurementError",
    "MeasurementWarning",
    "OrdinalGeometry",
    "RowAblation",
    "ScheduledCallback",
    "Scramble",
    "SpectralSparsity",
    "fisher_density",
    "fisher_spectrum",
    "layer_spectra",
    "learning_coefficient",
    "singular_orders",
]
