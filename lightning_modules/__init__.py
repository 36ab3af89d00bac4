"""One LightningModule for each model family."""

from .base import GaugedModule
from .errors import ModelError
from .grokking import Grokking, SequenceClassifier
from .regression import Regression

__all__ = ["GaugedModule", "Grokking", "ModelError", "Regression", "SequenceClassifier"]
