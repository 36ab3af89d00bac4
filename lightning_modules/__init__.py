"""One LightningModule for each model family."""

from .base import GaugedModule
from .errors import ModelError
from .grokking import Grokking, SequenceClassifier

__all__ = ["GaugedModule", "Grokking", "ModelError", "SequenceClassifier"]
