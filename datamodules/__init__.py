"""The tasks."""

from .errors import DataError
from .mnist import MnistArithmetic
from .modular import ModularTable
from .operations import Operation
from .ordinal import OrdinalPairs
from .stream import StreamDataModule, TensorDataModule
from .sums import IntegerSums
from .teacher import TeacherRegression

__all__ = [
    "DataError",
    "IntegerSums",
    "MnistArithmetic",
    "ModularTable",
    "Operation",
    "OrdinalPairs",
    "StreamDataModule",
    "TeacherRegression",
    "TensorDataModule",
]
