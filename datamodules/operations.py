"""Binary operations to learn: those of Power et al. (arXiv 2201.02177), and powers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import permutations
from typing import Literal

import torch
from sympy import isprime
from torch import Tensor

from .errors import DataError

Group = Literal["additive", "multiplicative"]


class Operation(ABC):
    """A table `(a, b) -> answer` over the tokens `0 .. modulus - 1`. Subclass it for your own.

    Attributes:
        group: The group that the table is the law of, whose Fourier basis should make it sparse.
        order: The number of elements, for a table that is not over residues.
    """

    group: Group | None = None
    order: int | None = None

    def count_elements(self, modulus: int) -> int | None:
        """`order`, where that may depend on the data's `modulus`."""
        return self.order

    def operands(self, modulus: int) -> tuple[Tensor, Tensor]:
        """The values that a and b take. By default all, or all but zero under multiplication."""
        values = torch.arange(int(self.group == "multiplicative"), modulus)
        return values, values

    @abstractmethod
    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        """The integer answers; they are reduced by the modulus afterwards."""


class Polynomial(Operation):
    def __init__(
        self, formula: Callable[[Tensor, Tensor], Tensor], group: Group | None = None
    ) -> None:
        self._formula, self.group = formula, group

    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        return self._formula(a, b)


class ProductFromZero(Operation):
    """`a * b` for a from 0 and b from 1, as in the published races to grok. It is no group."""

    def operands(self, modulus: int) -> tuple[Tensor, Tensor]:
        return torch.arange(modulus), torch.arange(1, modulus)

    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        return a * b


class Division(Operation):
    group = "multiplicative"

    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        if not isprime(modulus):
            raise DataError(f"Division needs a prime modulus, and {modulus} is not prime.")
        return a * torch.tensor([0, *(pow(n, -1, modulus) for n in range(1, modulus))])[b]


class DivisionOrSubtraction(Division):
    """`a / b` if b is odd, else `a - b`."""

    group = None

    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        return torch.where(b % 2 == 1, super().answer(a, b, modulus), a - b)


class Power(Operation):
    """`a ** b` for a and b from 1, by repeated squaring."""

    def operands(self, modulus: int) -> tuple[Tensor, Tensor]:
        return torch.arange(1, modulus), torch.arange(1, modulus)

    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        result = torch.ones_like(a)
        for bit in range(modulus.bit_length()):
            result = torch.where(b >> bit & 1 == 1, result * a % modulus, result)
            a = a * a % modulus
        return result


class S5(Operation):
    """A word in the permutations of five things, numbered in lexicographic order.

    Args:
        word: Letters `a` and `b`, and `A` for the inverse of a. `ab` applies b first.
    """

    order = 120

    def __init__(self, word: str) -> None:
        self._word = word

    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        elements = torch.tensor(list(permutations(range(5))))
        letters = {"a": elements[a], "b": elements[b], "A": elements[a].argsort(1)}
        product = letters[self._word[0]]
        for letter in self._word[1:]:
            product = product.gather(1, letters[letter])
        digits = 5 ** torch.arange(4, -1, -1)
        return torch.searchsorted(elements @ digits, product @ digits)


class Dihedral(Operation):
    """The symmetries of a polygon with `modulus` corners. Token `k + modulus * j` is `r^k s^j`."""

    def count_elements(self, modulus: int) -> int:
        return 2 * modulus

    def answer(self, a: Tensor, b: Tensor, modulus: int) -> Tensor:
        corners = modulus // 2  # here `modulus` is the number of elements
        flips_a, flips_b = a // corners, b // corners
        return (a + (1 - 2 * flips_a) * b) % corners + corners * (flips_a ^ flips_b)


OPERATIONS: dict[str, Operation] = {
    "add": Polynomial(lambda a, b: a + b, "additive"),
    "sub": Polynomial(lambda a, b: a - b, "additive"),
    "mul": Polynomial(lambda a, b: a * b, "multiplicative"),
    "mul_from_zero": ProductFromZero(),
    "div": Division(),
    "pow": Power(),
    "div_or_sub": DivisionOrSubtraction(),
    "x2+y2": Polynomial(lambda x, y: x**2 + y**2),
    "x2+xy+y2": Polynomial(lambda x, y: x**2 + x * y + y**2),
    "x2+xy+y2+x": Polynomial(lambda x, y: x**2 + x * y + y**2 + x),
    "x3+xy": Polynomial(lambda x, y: x**3 + x * y),
    "x3+xy2+y": Polynomial(lambda x, y: x**3 + x * y**2 + y),
    "dihedral": Dihedral(),
    "s5": S5("ab"),
    "s5_conjugate": S5("abA"),
    "s5_xyx": S5("aba"),
}
