"""Masks and chunks, the density, per-layer factors, and singular orders."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from marks import quick_only
from test_fisher import dense_eigenvalues
from torch import nn
from torch.utils.data import DataLoader
from twins import TOKENS, transformer

from gaugelab.callbacks import (
    FisherSpectrum,
    GaugeDrift,
    MeasurementError,
    fisher_density,
    fisher_spectrum,
    layer_spectra,
)
from gaugelab.callbacks.measures import memory
from gaugelab.callbacks.measures.layers import LayerSpectra, live
from gaugelab.callbacks.measures.order import LayerHistory, fit_order

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "accelerator": "cpu",
}


def mlp():
    return nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 4)).double()


def test_ignored_targets_are_as_if_absent_and_chunks_change_nothing():
    model, x = mlp(), torch.randn(9, 6, 5, dtype=torch.float64)
    mask = torch.rand(9, 6) < 0.6
    whole, chunked = (
        fisher_spectrum(model, x, mask=mask, chunk_size=n, tolerance=1e-9) for n in (9, 2)
    )
    torch.testing.assert_close(whole.eigenvalues, dense_eigenvalues(model, x[mask])[:10])
    torch.testing.assert_close(vars(chunked), vars(whole), atol=1e-9, rtol=1e-9)

    whole, chunked = (layer_spectra(model, x, mask=mask, chunk_size=n)["3"] for n in (9, 2))
    torch.testing.assert_close(vars(chunked), vars(whole))
    torch.testing.assert_close(whole.activations, layer_spectra(model, x[mask])["3"].activations)


def test_a_large_vocabulary_is_taken_a_sample_at_a_time(monkeypatch):
    monkeypatch.setattr(memory, "memory_of", lambda _: memory.Memory(2**29, 2**29))  # 0.5 GB
    model, sizes = nn.Sequential(nn.Embedding(10, 2), nn.Linear(2, 50257)), []
    model.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    fisher_spectrum(model, torch.randint(10, (3, 8)), top_k=1, tolerance=0.9, trace_samples=2)
    assert set(sizes) == {1}
    with pytest.raises(MeasurementError, match="One chunk of the probe would take"):
        fisher_spectrum(model, torch.randint(10, (40, 8)), chunk_size=40)


def test_a_probe_that_cannot_fit_is_refused_before_it_starts():
    with pytest.raises(MeasurementError, match="GB"):
        fisher_spectrum(nn.Linear(10**5, 10**5, device="meta"), torch.zeros(1), top_k=500)


def test_the_density_has_the_dense_spectrums_distribution():
    model, x = mlp(), torch.randn(50, 5, dtype=torch.float64)
    values, shares = fisher_density(model, x, steps=50, vectors=40)
    dense = dense_eigenvalues(model, x)
    assert shares.sum() == pytest.approx(1)
    assert values.max() == pytest.approx(float(dense[0]))
    for cut in (1e-3, 1e-2, 1e-1):
        assert shares[values > cut].sum() == pytest.approx(
            float((dense > cut).double().mean()), abs=0.05
        )


def test_a_layers_factor_is_the_fisher_of_its_bias():
    model, x = mlp(), torch.randn(40, 5, dtype=torch.float64)
    nn.init.normal_(model[0].bias)
    found = layer_spectra(model, x)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter is model[1].bias)
    expected = fisher_spectrum(model, x, top_k=7, tolerance=1e-12).eigenvalues
    torch.testing.assert_close(found["1"].fisher, expected)
    normed = model[0](x)
    singular = torch.linalg.svdvals(normed - normed.mean(0))
    torch.testing.assert_close(found["1"].activations, singular.square() / 40)
    # The logit shift and the LayerNorm each take one direction.
    assert (live(found["3"].fisher), live(found["1"].activations)) == (3, 4)
    sampled = layer_spectra(model, x[:, None], samples=400)["1"].fisher
    torch.testing.assert_close(sampled[:3], expected[:3], rtol=0.05, atol=0)


@pytest.mark.parametrize("chunk_size", [1, 2, 5])
def test_a_layer_that_is_wider_than_its_probe_is_decomposed_at_the_probes_size(
    chunk_size, monkeypatch
):
    model = nn.Sequential(nn.Linear(3, 200), nn.Tanh(), nn.Linear(200, 4)).double()
    x, sizes, eigvalsh = torch.randn(5, 3, dtype=torch.float64), [], torch.linalg.eigvalsh
    monkeypatch.setattr(torch.linalg, "eigvalsh", lambda m: sizes.append(len(m)) or eigvalsh(m))
    found = layer_spectra(model, x, chunk_size=chunk_size)
    assert max(sizes) <= 5 * 4  # a row for each sample and class

    hidden = model[:2](x).detach()
    torch.testing.assert_close(found["2"].activations, eigvalsh(hidden.T.cov(correction=0)).flip(0))
    p, jacobians = model(x).detach().softmax(1), model[2].weight * (1 - hidden[:, None] ** 2)
    curvature = torch.diag_embed(p) - p[:, :, None] * p[:, None]
    factor = (jacobians.mT @ curvature @ jacobians).mean(0).detach()
    torch.testing.assert_close(found["0"].fisher, eigvalsh(factor).flip(0))


def test_the_tuned_transformer_is_measured_by_its_plain_path():
    model = transformer()
    tuned = layer_spectra(model, TOKENS)
    assert model.tuned
    model.tuned = False
    for name, spectra in layer_spectra(model, TOKENS).items():
        torch.testing.assert_close(vars(tuned[name]), vars(spectra))


def test_only_a_falling_power_law_is_readable():
    t = torch.linspace(0, -4, 30)
    assert fit_order(t, 4 * t + 1).order == pytest.approx(3)
    for distances, values in [
        (t, t.sin() * 0),
        (t, torch.randn(30)),
        (t, -t),
        (t / 20, t),
        (-t, -t),
        (t, (4 * t).clamp_min(-13)),  # it ends in a plateau
        (t / 2, -(-t / 2).exp()),  # an exponential in 1 / t
    ]:
        assert fit_order(distances, values).order is None


def orders_of(fisher, likelihood=(), history=None, distances=None):
    """What a layer reads whose Fisher factor is `fisher(t)`, as its last weights fall with t."""
    history = history or LayerHistory()
    for t in torch.logspace(0, -1.5, 20).double() if distances is None else distances:
        weights = torch.tensor([4, 4, 4, t**2], dtype=torch.float64)
        factor = torch.tensor(fisher(t), dtype=torch.float64)
        history.add("layer", LayerSpectra(factor, torch.ones(4).double(), weights))
    fits = history.fits(*likelihood)["layer"]
    return fits["fisher_min"].order, fits["fisher_det"].order


def test_the_determinant_is_read_only_if_one_direction_dies():
    assert orders_of(lambda t: [2, 2, 2, t**4]) == pytest.approx((3, 3))
    for dying in (2, 3, 300):
        assert orders_of(lambda t, n=dying: [2] + [t**4] * n) == (pytest.approx(3), None)
    assert orders_of(lambda t: [2, 2, t, t**4]) == (pytest.approx(3), None)


def test_a_softmax_that_saturates_is_no_singularity():
    def falling(t):
        return [t**9, t**9 / 2, t**9 / 3]

    assert orders_of(falling) == (None, None)
    assert orders_of(falling, ["gaussian"]) == (pytest.approx(5.5), None)


def test_eigenvalues_lost_in_round_off_do_not_bend_the_fit():
    distances = torch.logspace(0, -4.5, 40).double()
    found = orders_of(lambda t: [1, t**4 + 1e-16], distances=distances)
    assert found == pytest.approx((3, 3), abs=0.005)


def test_a_history_with_four_columns_is_continued():
    logs = [[t, 4 * t, 4 * t, 0.0] for t in torch.linspace(0, -3, 12).tolist()]
    history = LayerHistory({"ranks": {"layer": [4, 2, 4]}, "logs": {"layer": logs}})
    later = torch.tensor([-3.2, -3.4]).double().exp()
    assert orders_of(lambda t: [1, t**4], (), history, later) == pytest.approx((3, 3))


class LinearNetwork(LightningModule):
    """Balanced at the start, and taught a map that lacks one direction."""

    likelihood = "gaussian"

    def __init__(self, depth):
        super().__init__()
        frames = [
            torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64))[0] for _ in range(depth + 1)
        ]
        self.layers = nn.Sequential(*[nn.Linear(4, 4, bias=False).double() for _ in range(depth)])
        for layer, before, after in zip(self.layers, frames, frames[1:], strict=False):
            layer.weight.data = 0.7 * after @ before.T
        skewed = torch.linalg.qr(frames[0] + 0.1 * torch.randn(4, 4))[0]
        self.teacher = (
            frames[-1]
            @ frames[0].T
            @ skewed
            @ torch.diag(torch.tensor([2, 1.5, 1, 0])).double()
            @ skewed.T
        )

    def forward(self, x):
        return self.layers(x)

    def training_step(self, x):
        return (self(x) - x @ self.teacher.T).square().sum(1).mean() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, weight_decay=0.05)


@pytest.mark.parametrize("depth", quick_only([3], [2, 3, 4]))
def test_a_linear_network_reads_its_depth_from_a_real_trajectory(depth):
    trainer = Trainer(max_steps=900, callbacks=FisherSpectrum(1, layers=True, every=45), **QUIET)
    x = torch.randn(256, 4, dtype=torch.float64)
    trainer.fit(LinearNetwork(depth), DataLoader([x] * 900, batch_size=None))
    orders = [
        float(trainer.callback_metrics[f"fisher/order/fisher_min/layers.{i}"]) for i in range(depth)
    ]
    assert orders[:-1] == pytest.approx(range(depth, 1, -1), abs=0.1)
    assert math.isnan(orders[-1])  # the last layer's factor is the identity: there is no power law
    assert trainer.callback_metrics["fisher/readable_cells"] == 3 * (depth - 1)


def test_a_linear_network_that_loses_two_directions_reads_no_other_order():
    module = LinearNetwork(3)
    left, values, right = torch.linalg.svd(module.teacher)
    module.teacher = left[:, :2] * values[:2] @ right[:2]
    trainer = Trainer(max_steps=900, callbacks=FisherSpectrum(1, layers=True, every=45), **QUIET)
    x = torch.randn(256, 4, dtype=torch.float64)
    trainer.fit(module, DataLoader([x] * 900, batch_size=None))
    metrics = trainer.callback_metrics
    assert metrics["fisher/order/fisher_min/layers.0"] == pytest.approx(3, abs=0.1)
    assert metrics["fisher/order/fisher_det/layers.0"].isnan()


class Tagger(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def on_train_batch_end(self, *_):
        if self.global_step in (3, 53):
            gc.collect()
            self.alive = [
                *getattr(self, "alive", []),
                sum(type(x) is torch.Tensor for x in gc.get_objects()),
            ]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@pytest.mark.slow
def test_the_callback_skips_ignored_targets_and_holds_no_tensor_over_fifty_probes():
    x, y = torch.randn(6, 3, 5, dtype=torch.float64), torch.randint(4, (6, 3))
    y[:, 0] = -100
    callbacks = [FisherSpectrum(2, layers=True, canonical=True, every=1), GaugeDrift(every=1)]
    trainer, module = Trainer(max_steps=54, callbacks=callbacks, **QUIET), Tagger()
    trainer.fit(module, DataLoader([(x, y)] * 54, batch_size=None))
    expected = dense_eigenvalues(module.layers, x[:, 1:])[0]
    assert trainer.callback_metrics["fisher/lambda_max"] == pytest.approx(float(expected), rel=1e-3)
    assert module.alive[0] == module.alive[1]
