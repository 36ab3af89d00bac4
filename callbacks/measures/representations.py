"""Any finite group from its table: its irreducible representations, and its Fourier transform."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..errors import MeasurementError
from .cycles import positions_among

MAX_ORDER = 2048
_SAME_EIGENVALUE = 1e-11  # of the largest


class NotAGroup(MeasurementError):
    """The message says which axiom fails, and where."""


@dataclass(frozen=True, eq=False)
class FiniteGroup:
    """A group of tokens. It transforms signals as `Cycles` does for an abelian one.

    A *frequency* is the number of a representation in `irreps`, and stands for its complex
    conjugate too, since a real signal has the same energy in both.

    Attributes:
        tokens: Each element's token. An element's *position* is its index here.
        products: The position of `a * b`, [positions of a, positions of b].
    """

    tokens: Tensor
    products: Tensor

    @classmethod
    def from_table(cls, answers: Tensor, tokens: Tensor | None = None) -> "FiniteGroup":
        """The group in which `tokens[i] * tokens[j] = answers[i, j]`, or else `NotAGroup`.

        Without `tokens`, the elements are 0 to n - 1.
        """
        answers = torch.as_tensor(answers).long().cpu()
        if answers.ndim != 2 or not 0 < len(answers) == answers.shape[1]:
            raise NotAGroup(f"The table is not a group: it is {list(answers.shape)}, not square.")
        check_order(len(answers))
        tokens = torch.arange(len(answers)) if tokens is None else tokens.cpu()
        products = torch.where(answers < 0, -1, positions_among(tokens, answers.clamp_min(0)))
        if fault := _broken_axiom(products, tokens.tolist()):
            raise NotAGroup(f"The table is not a group: {fault}.")
        return cls(tokens, products)

    def __len__(self) -> int:
        return len(self.tokens)

    def positions(self, tokens: Tensor) -> Tensor:
        """Where each token stands in the group, or -1 if it is not in it."""
        return positions_among(self.tokens, tokens)

    @cached_property
    def irreps(self) -> list[Tensor]:
        """One unitary representation of each kind, [positions, d, d], the trivial one first.

        A random Hermitian matrix `H[a, b] = f(a^-1 b)` commutes with the regular representation,
        and each of its eigenspaces carries one irreducible copy (Dixon, 1970).
        """
        order, identity = len(self), _identities(self.products)[0]
        quotients = self.products[(self.products == identity).long().argmax(1)]  # a^-1 b
        generator = torch.Generator().manual_seed(0)
        mixing = torch.randn(order, dtype=torch.complex128, generator=generator)[quotients]
        values, vectors = torch.linalg.eigh(mixing + mixing.mH)
        gaps = values.diff() > _SAME_EIGENVALUE * values.abs().max()
        found, covered = [], torch.zeros(order, dtype=torch.bool)
        for span in torch.arange(order).tensor_split(gaps.nonzero()[:, 0] + 1):
            if covered[span[0]]:
                continue
            basis = vectors[:, span]
            irrep = torch.cat([basis.mH @ basis[rows] for rows in quotients.split(64)])
            found.append(irrep)
            if len(span) > 1:  # its other copies are the eigenvectors in the span of its entries
                overlaps = (irrep.flatten(1).T @ vectors).abs().square().sum(0)
                covered |= overlaps * len(span) / order > 0.5
        return sorted(found, key=_sort_key)

    @cached_property
    def characters(self) -> Tensor:
        """Each representation's trace at each element, [irreps, positions]."""
        return torch.stack([_traces(irrep) for irrep in self.irreps])

    @cached_property
    def frequencies(self) -> Tensor:
        """One of each conjugate pair of representations, without the trivial one."""
        return self._owners.unique()[1:]

    @cached_property
    def sizes(self) -> Tensor:
        """The number of real basis functions at each frequency: d^2, or twice that for a pair."""
        return self._owners.bincount()[self.frequencies]

    def energies(self, signal: Tensor) -> Tensor:
        """The energy at each frequency, of a signal [positions, channels].

        The basis is orthonormal: with the constant's, the energies sum to the signal's own.
        """
        energy = self._transform(signal).abs().square()
        totals = energy.new_zeros(len(self.irreps), energy.shape[1])
        return totals.index_add_(0, self._owners, energy)[self.frequencies]

    def keep(self, signal: Tensor, frequencies: Tensor) -> Tensor:
        """The part of `signal`, [positions, channels], that lies at the given frequencies."""
        kept = torch.isin(self._owners, frequencies)
        return (self._basis[:, kept] @ self._transform(signal)[kept]).real

    @cached_property
    def _basis(self) -> Tensor:
        """The representations' entries, which are orthogonal functions: [positions, positions]."""
        return torch.cat([x.flatten(1) * (x.shape[1] / len(self)) ** 0.5 for x in self.irreps], 1)

    @cached_property
    def _owners(self) -> Tensor:
        """The frequency of each function in the basis."""
        conjugates = (self.characters @ self.characters.T).real.argmax(1)
        frequencies = conjugates.minimum(torch.arange(len(conjugates)))
        return frequencies.repeat_interleave(torch.tensor([x.shape[1] ** 2 for x in self.irreps]))

    def _transform(self, signal: Tensor) -> Tensor:
        return self._basis.mH @ signal.cpu().to(torch.complex128)


def check_order(order: int) -> None:
    if order > MAX_ORDER:
        raise MeasurementError(f"The table has {order:,} elements, and the limit is {MAX_ORDER:,}.")


def _traces(irrep: Tensor) -> Tensor:
    return irrep.diagonal(dim1=1, dim2=2).sum(1)


def _sort_key(irrep: Tensor) -> tuple[int, list[float], list[float]]:
    """By dimension, and then by character, so that round-off cannot change the numbering."""
    traces = _traces(irrep)
    return irrep.shape[1], *((-x).round(decimals=5).tolist() for x in (traces.real, traces.imag))  # pyright: ignore[reportReturnType]


def _identities(products: Tensor) -> list[int]:
    everything = torch.arange(len(products))
    both_sides = (products == everything).all(1) & (everything == products.T).all(1)
    return everything[both_sides].tolist()


def _broken_axiom(products: Tensor, names: list[int]) -> str | None:
    if (outside := (products < 0).nonzero()).numel():
        a, b = (names[i] for i in outside[0])
        return f"{a} * {b} is not one of its elements"
    if not (identities := _identities(products)):
        return "no element is an identity"
    inverts = (products == identities[0]) & (identities[0] == products.T)
    if not inverts.any(1).all():
        return f"{names[int(inverts.any(1).long().argmin())]} has no inverse"
    # Light's test: it is enough that (a b) c = a (b c) for each b of a generating set.
    reached = torch.zeros(len(products), dtype=torch.bool)
    while not reached.all():
        b = int(reached.long().argmin())
        if (wrong := (products[products[:, b]] != products[:, products[b]]).nonzero()).numel():
            a, c, b = (names[i] for i in (*wrong[0], b))
            return f"({a} * {b}) * {c} differs from {a} * ({b} * {c})"
        reached[b] = True
        while not reached[new := products[reached][:, reached]].all():
            reached[new] = True
    return None
