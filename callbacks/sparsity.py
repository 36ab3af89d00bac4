"""Watch a Fourier circuit form."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from matplotlib.figure import Figure

from . import figures
from .errors import MeasurementError
from .figures.clock import CORNER
from .measures.cycles import Cycles, positions_among
from .measures.representations import FiniteGroup, NotAGroup, check_order
from .measures.spectral import (
    TUNED_SHARE,
    Group,
    KeyLogits,
    NeuronTuning,
    amplitudes,
    gini,
    key_frequencies,
    participation_ratio,
)
from .protocols import Neurons, Table, chunks, data_of, require, whole_table
from .scheduled import ScheduledCallback

SHOWN_NEURONS = 4


class SpectralSparsity(ScheduledCallback):
    """Logs how sparse the embedding is in the additive and the multiplicative Fourier basis.

    Where the task is a group's law, it also logs the key frequencies, the share of tuned neurons
    and the restricted and excluded loss, in that group's basis. A table that names no basis is
    tested for being a group, whose irreducible representations are then its frequencies.

    Args:
        frequencies: Take the restricted and excluded loss at these, such as a finished run's key
            frequencies. By default each step's own are used, and there are none before grokking.
        every: Fire at multiples of this step.
        per_decade: Fire this many times for each factor of ten in the step.
        figures_every: Draw figures at multiples of this step, besides at the end.
    """

    option = "spectrum"
    headlines = (
        (
            "embedding",
            "Gini {spectrum/gini_multiplicative:.2f} in the multiplicative basis, "
            "{spectrum/gini_additive:.2f} in the additive",
        ),
        (
            "circuit",
            "{spectrum/key_frequencies:.0f} key frequencies, "
            "{spectrum/tuned_fraction:.0%} of neurons tuned to one frequency",
        ),
        (
            "embedding",
            "Gini {spectrum/gini_group:.2f} over the group's representations, "
            "{spectrum/key_frequencies:.0f} of them key",
        ),
    )
    better: ClassVar = {
        "spectrum/gini_*": "higher",
        "spectrum/participation_*": "lower",
        "spectrum/tuned_fraction": "higher",
        "spectrum/restricted_loss": "lower",
        "spectrum/excluded_loss": "higher",
    }

    def __init__(
        self,
        frequencies: list[int] | None = None,
        every: int | None = None,
        per_decade: int | None = None,
        figures_every: int | None = None,
    ) -> None:
        super().__init__(every, per_decade, figures_every)
        self.frequencies = frequencies

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(pl_module, Neurons, self)
        table = require(data_of(trainer), Table, self)
        self._bases: dict[str, Group] = {}
        if table.modulus is not None:
            bases = {
                "additive": Cycles.additive(table.modulus),
                "multiplicative": Cycles.multiplicative(table.modulus),
            }
            self._bases = {name: group for name, group in bases.items() if len(group) > 1}
        self._own, reason = table.group or "group", "Its group has one element."
        if table.group is None:
            try:
                self._bases["group"] = _group_of(table)
            except MeasurementError as error:
                reason = str(error)
        self._group = self._bases.get(self._own)
        if self._group is None:
            logged = "only the embedding's spectra" if self._bases else "nothing"
            rank_zero_info(
                f"This table has no Fourier basis, so SpectralSparsity logs {logged}. {reason}"
            )
        elif unknown := {*(self.frequencies or ())} - {*self._group.frequencies.tolist()}:
            raise MeasurementError(f"This table's group has no frequency {min(unknown)}.")

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        model, table = require(module, Neurons, self), require(data_of(trainer), Table, self)
        used = torch.cat([x[:, :2].unique() for x, _ in whole_table(table, module.device)])
        embedding = model.token_embeddings()
        self._spectra = {name: amplitudes(embedding, g, used) for name, g in self._bases.items()}
        values = {}
        for name, spectrum in self._spectra.items():
            values[f"spectrum/gini_{name}"] = gini(spectrum)
            values[f"spectrum/participation_{name}"] = participation_ratio(spectrum)
        if self._group is None:
            return values

        keys = key_frequencies(self._spectra[self._own], self._group)
        kept = torch.tensor(self.frequencies) if self.frequencies else keys
        tuning = NeuronTuning(self._group) if isinstance(self._group, Cycles) else None
        key_logits = KeyLogits(self._group, kept)
        for tokens, answers in whole_table(table, module.device):
            logits, neurons = model.logits_and_neurons(tokens)
            key_logits.add(logits, answers)
            if tuning:
                tuning.add(tokens[:, 0], tokens[:, 1], neurons)
        excluded, pairs = 0.0, 0  # not a list: small tensors kept between chunks fragment the heap
        for tokens, answers in chunks(table, module.device, ("train",)):
            losses = key_logits.excluded_losses(model.logits_and_neurons(tokens)[0], answers)
            excluded, pairs = excluded + float(losses.sum()), pairs + len(losses)
        if tuning:
            self._best, self._shares = tuning.result()
            values["spectrum/tuned_fraction"] = float((self._shares > TUNED_SHARE).double().mean())
        return values | {
            "spectrum/key_frequencies": len(keys),
            "spectrum/restricted_loss": key_logits.restricted_loss(),
            "spectrum/excluded_loss": excluded / pairs if pairs else torch.nan,
        }

    def figures(self, trainer: Trainer, module: LightningModule) -> Iterator[tuple[str, Figure]]:
        model, table = require(module, Neurons, self), require(data_of(trainer), Table, self)
        if self._bases:
            yield "spectrum", figures.spectra(self._spectra, self._bases, self._own)
        if not isinstance(group := self._group, Cycles):
            return
        label = "log " if table.group == "multiplicative" else ""
        yield "singular_vectors", figures.singular_vectors(model.token_embeddings(), group, label)

        shown = self._typical_neurons()
        maps = torch.full((len(shown), len(group), len(group)), torch.nan)
        # The figure has only a corner of the table, in the group's order and in the numerical one.
        order = group.tokens.flatten()
        visible = torch.cat([order[:CORNER], order.sort().values[:CORNER]]).to(module.device)
        pairs = whole_table(table, module.device)
        tokens = torch.cat([x[torch.isin(x[:, :2], visible).all(1)] for x, _ in pairs])
        a, b = group.positions(tokens[:, :2].cpu()).T
        maps[:, a, b] = model.logits_and_neurons(tokens)[1][:, shown].float().cpu().T
        titles = [f"neuron {n}: $k$ = {self._best[n]}, {self._shares[n]:.0%}" for n in shown]
        yield "neurons", figures.neuron_maps(maps, group, titles, label)

    def _typical_neurons(self) -> list[int]:
        """For each of the commonest frequencies, the neuron with the median tuning."""
        frequencies, counts = self._best.unique(return_counts=True)
        shown = []
        for frequency in (
            frequencies[counts.topk(min(SHOWN_NEURONS, len(counts))).indices].sort().values
        ):
            (members,) = torch.where(self._best == frequency)
            shown.append(int(members[self._shares[members].median(0).indices]))
        return shown


def _group_of(table: Table) -> FiniteGroup:
    """The group whose law the table is, over the tokens that it has."""
    cpu = torch.device("cpu")
    tokens = torch.cat([x[:, :2].unique().cpu() for x, _ in whole_table(table, cpu)]).unique()
    check_order(len(tokens))
    answers = torch.full((len(tokens), len(tokens)), -1)
    for pairs, found in whole_table(table, cpu):
        a, b = positions_among(tokens, pairs[:, :2].cpu()).T
        answers[a, b] = found.cpu()
    if (absent := (answers < 0).nonzero()).numel():
        a, b = tokens[absent[0]].tolist()
        raise NotAGroup(f"The table is not a group: it has no entry for {a} * {b}.")
    return FiniteGroup.from_table(answers, tokens)
