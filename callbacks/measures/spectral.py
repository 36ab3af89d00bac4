"""How sparse an embedding, a layer of neurons or a table of logits is in a Fourier basis."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .cycles import Cycles
from .representations import FiniteGroup

Group = Cycles | FiniteGroup

KEY_FREQUENCY_FACTOR = 5  # times the median amplitude
TUNED_SHARE = 0.85


def amplitudes(embedding: Tensor, group: Group, used: Tensor | None = None) -> Tensor:
    """The embedding's amplitude at each of `group.frequencies`, over its whole width.

    A `FiniteGroup`'s frequencies have different sizes, so there it is the amplitude per basis
    function. A random embedding then has a flat spectrum in every group.

    Args:
        embedding: One row a token.
        group: The basis.
        used: The tokens that the task has. Any other row was never trained and counts as the mean.
    """
    tokens = group.tokens.flatten()
    rows = embedding.detach().double().cpu()[tokens]
    if used is not None:
        present = torch.isin(tokens, used.cpu())
        rows[~present] = rows[present].mean(0)
    energies = group.energies(rows).sum(1)
    return (energies / group.sizes if isinstance(group, FiniteGroup) else energies).sqrt()


def gini(values: Tensor) -> float:
    """0 for equal values, `1 - 1/n` for a single non-zero one."""
    count = len(values)
    ranks = torch.arange(1, count + 1)
    return float(((2 * ranks - count - 1) * values.sort().values).sum() / (count * values.sum()))


def participation_ratio(values: Tensor) -> float:
    """The effective number of non-zero values: `sum(x^2)^2 / sum(x^4)`."""
    return float(values.square().sum().square() / values.pow(4).sum())


def key_frequencies(spectrum: Tensor, group: Group) -> Tensor:
    """The frequencies whose amplitude is above five times the median.

    A `FiniteGroup` may have so few that half of them are key, so it takes the lower median.
    """
    median = spectrum.median() if isinstance(group, FiniteGroup) else spectrum.quantile(0.5)
    return group.frequencies[spectrum > KEY_FREQUENCY_FACTOR * median]


class NeuronTuning:
    """Each neuron's best frequency over the (a, b) grid, gathered a chunk of pairs at a time.

    Frequency k owns the terms {constant, sin k, cos k} x {constant, sin k, cos k}. Those are
    functions of a, b, a + b or a - b alone, so four one-dimensional transforms stand in for the
    two-dimensional one, and the grid is never held in memory.
    """

    def __init__(self, group: Cycles) -> None:
        self._group = group
        self._counts = torch.zeros(4, len(group), dtype=torch.float64)
        self._sums = self._squares = torch.zeros(0)  # the first chunk gives their shape and device

    def add(self, a: Tensor, b: Tensor, activations: Tensor) -> None:
        """Take in tokens a and b, [pairs], and the neurons' activations, [pairs, neurons]."""
        group = self._group
        a, b = group.positions(a), group.positions(b)
        if not (inside := (a >= 0) & (b >= 0)).all():
            a, b, activations = a[inside], b[inside], activations[inside]
        activations = activations.double()
        classes = torch.stack([a, b, group.combine(a, b), group.combine(a, b, -1)])
        if not self._sums.numel():
            self._sums = activations.new_zeros(4, len(group), activations.shape[1])
            self._squares = activations.new_zeros(activations.shape[1])
        for total, counts, index in zip(self._sums, self._counts, classes, strict=True):
            total.index_add_(0, index, activations)
            counts += index.bincount(minlength=len(group)).cpu()
        self._squares += activations.square().sum(0)

    def result(self) -> tuple[Tensor, Tensor]:
        """Each neuron's best frequency, and that frequency's share of its variance."""
        group, pairs = self._group, self._counts[0].sum()
        sums, squares = self._sums.cpu(), self._squares.cpu()
        mean = sums[0].sum(0) / pairs
        centred = sums - self._counts[..., None] * mean
        by_a, by_b, by_sum, by_difference = (group.energies(part) for part in centred)
        distinct = group.negatives[group.frequencies] != group.frequencies  # else a - b is a + b
        energy = (by_a + by_b + by_sum + by_difference * distinct[:, None]) / len(group)
        variance = squares - pairs * mean.square()
        best, index = energy.max(0)
        varies = variance > 1e-12 * squares
        return group.frequencies[index], torch.where(varies, best / variance, 0)


class KeyLogits:
    """The part of a table's logits that is a key frequency of the answer, as in Nanda et al.

    The terms in the sum of the (log) inputs are the mean logits over pairs with the same answer.
    Call `add` on the whole table, then ask for the losses.
    """

    def __init__(self, group: Group, frequencies: Tensor) -> None:
        self._group, self._frequencies = group, frequencies
        self._counts = torch.zeros(len(group), 1)
        self._sums = torch.zeros(0)  # the first chunk gives their shape and device

    def add(self, logits: Tensor, targets: Tensor) -> None:
        answers = self._group.positions(targets)
        if not (inside := answers >= 0).all():
            logits, answers = logits[inside], answers[inside]
        if not self._sums.numel():
            self._sums = logits.new_zeros(len(self._group), logits.shape[1], dtype=torch.float64)
        self._sums.index_add_(0, answers, logits.double())
        self._counts += answers.bincount(minlength=len(self._group)).cpu()[:, None]

    def restricted_loss(self) -> float:
        """The loss over the table with only the constant and the key terms kept."""
        logits = self._key_terms + self._sums.sum(0).cpu() / self._counts.sum()
        losses = F.cross_entropy(logits, self._group.tokens.flatten(), reduction="none")
        return float(losses @ self._counts[:, 0].double() / self._counts.sum())

    def excluded_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss of each given pair with the key terms taken out."""
        answers = self._group.positions(targets)
        inside = answers >= 0
        key_terms = self._key_terms.to(logits.device)[answers[inside]]
        return F.cross_entropy(logits[inside] - key_terms, targets[inside], reduction="none")

    @cached_property
    def _key_terms(self) -> Tensor:
        return self._group.keep(self._sums.cpu() / self._counts.clamp_min(1), self._frequencies)
