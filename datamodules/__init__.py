"""The tasks."""

from .errors import DataError
from .images import ImageFolders
from .mnist import MnistArithmetic
from .modular import ModularTable
from .operations import Operation
from .ordinal import OrdinalPairs
from .stream import MODEL_ARGUMENTS, StreamDataModule
from .sums import IntegerSums
from .teacher import TeacherRegression
from .tensors import TensorDataModule
from .text import TextFile

__all__ = [
    "MODEL_ARGUMENTS",
    "DataError",
    "ImageFolders",
    "IntegerSums",
    "MnistArithmetic",
    "ModularTable",
    "Operation",
    "OrdinalPairs",
    "StreamDataModule",
    "TeacherRegression",
    "TensorDataModule",
    "TextFile",
]
