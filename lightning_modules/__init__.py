"""One LightningModule for each model family."""

from .arithmetic import SupervisedArithmetic
from .base import GaugedModule
from .errors import ModelError
from .grokking import Grokking
from .jepa import Jepa
from .ordinal import Ordinal
from .pfe import PrimeRows
from .regression import Regression
from .sequence import SequenceClassifier

__all__ = [
    "GaugedModule",
    "Grokking",
    "Jepa",
    "ModelError",
    "Ordinal",
    "PrimeRows",
    "Regression",
    "SequenceClassifier",
    "SupervisedArithmetic",
]
