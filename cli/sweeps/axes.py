"""A grid's option as a line, on which a search can step beyond and between the listed values."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

DIGITS = 3  # significant ones, in a value that a search adds
_DECAY_RATE = re.compile(r"momentum|beta")


@dataclass(frozen=True)
class Axis:
    """The values that a grid lists for one option, at the positions 0, 1, 2 and so on.

    Other positions continue the spacing of the two nearest values, on a logarithmic scale. For a
    momentum or a beta that is the scale of `b / (1 - b)`, so it never reaches 1.

    Attributes:
        values: In increasing order. Each is a number, or a list in which one number varies.
        numbers: That number, for each value.
        is_decay_rate: Whether it is a momentum or a beta.
    """

    values: list[Any]
    numbers: list[float]
    is_decay_rate: bool

    @classmethod
    def of(cls, option: str, values: Sequence[Any]) -> "Axis | None":
        """None for values that lie on no line: names, negative numbers, or a single one."""
        rows = [value if isinstance(value, list) else [value] for value in values]
        if len({len(row) for row in rows}) != 1:
            return None
        varying = [c for c in zip(*rows, strict=True) if any(entry != c[0] for entry in c)]
        if len(varying) != 1:
            return None
        (numbers,) = varying
        if not all(type(number) in (int, float) and 0 <= number < math.inf for number in numbers):
            return None
        order = sorted(range(len(values)), key=numbers.__getitem__)
        is_decay_rate = bool(_DECAY_RATE.search(option.rpartition(".")[2])) and max(numbers) < 1
        return cls([values[i] for i in order], [numbers[i] for i in order], is_decay_rate)

    @property
    def is_continuous(self) -> bool:
        """Whether a search may add values. Whole numbers are taken for sizes, such as a width."""
        has_spacing = sum(number > 0 for number in self.numbers) > 1
        return has_spacing and any(isinstance(number, float) for number in self.numbers)

    def number_of(self, value: Any) -> float:
        return self.numbers[self.values.index(value)]

    def is_end(self, value: Any) -> bool:
        """Whether it is the largest value or the smallest, where zero is a limit and no end."""
        return value == self.values[-1] or (value == self.values[0] and self.numbers[0] > 0)

    def at(self, position: float) -> Any:
        """The value at any position, or None beside a zero, which has no logarithm."""
        if position in range(len(self.values)):
            return self.values[int(position)]
        left = min(max(math.floor(position), 0), len(self.values) - 2)
        low, high = self.numbers[left : left + 2]
        if low == 0:
            return None
        if self.is_decay_rate:
            low, high = low / (1 - low), high / (1 - high)
        number = low * (high / low) ** (position - left)
        number = (
            round(1 - _rounded(1 / (1 + number)), 12) if self.is_decay_rate else _rounded(number)
        )
        if not isinstance(self.values[0], list):
            return number
        return [
            a if a == b else number for a, b in zip(self.values[0], self.values[-1], strict=True)
        ]


def _rounded(number: float) -> float:
    return float(f"{number:.{DIGITS}g}")
