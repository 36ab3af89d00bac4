"""One LightningModule for each model family."""

from .arithmetic import SupervisedArithmetic
from .base import GaugedModule
from .errors import ModelError
from .grokking import ForcedRotation, Grokking
from .hugging_face import HuggingFaceLanguageModel
from .jepa import Jepa
from .language import LanguageModel
from .ordinal import Ordinal
from .pfe import PrimeRows
from .regression import Regression
from .sequence import SequenceClassifier
from .vision import ImageClassifier

__all__ = [
    "ForcedRotation",
    "GaugedModule",
    "Grokking",
    "HuggingFaceLanguageModel",
    "ImageClassifier",
    "Jepa",
    "LanguageModel",
    "ModelError",
    "Ordinal",
    "PrimeRows",
    "Regression",
    "SequenceClassifier",
    "SupervisedArithmetic",
]
