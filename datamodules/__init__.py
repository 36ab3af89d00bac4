"""The tasks."""

from .errors import DataError
from .modular import ModularTable
from .operations import Operation
from .stream import StreamDataModule, TensorDataModule
from .teacher import TeacherRegression

__all__ = [
    "DataError",
    "ModularTable",
    "Operation",
    "StreamDataModule",
    "TeacherRegression",
    "TensorDataModule",
]
