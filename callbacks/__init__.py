"""Lightning callbacks that measure geometry. They work on any LightningModule."""

from .drift import GaugeDrift
from .errors import MeasurementError
from .fisher import FisherSpectrum
from .measures.fisher import fisher_spectrum
from .scheduled import ScheduledCallback
from .sparsity import SpectralSparsity

__all__ = [
    "FisherSpectrum",
    "GaugeDrift",
    "MeasurementError",
    "ScheduledCallback",
    "SpectralSparsity",
    "fisher_spectrum",
]
