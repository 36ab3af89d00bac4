"""The tasks."""

from .errors import DataError
from .images import ImageFolders
from .mnist import MnistArithmetic
from .modular import ModularTable
from .operations import Operation
from .ordinal import OrdinalPairs
from .stream import StreamDataModule, TensorDataModule
from .sums import IntegerSums
from .teacher import TeacherRegression
from .text import TextFile

__all__ = [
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
