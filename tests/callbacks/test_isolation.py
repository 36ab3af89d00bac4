"""Every probe gives the same answers however a model is written, and leaves no trace in it."""

import random
from collections import deque
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from marks import quick_only
from test_fisher import dense_eigenvalues
from test_layers import QUIET
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader

from gaugelab.callbacks import (
    FisherSpectrum,
    GaugeDrift,
    MeasurementError,
    ScheduledCallback,
    fisher_density,
    fisher_spectrum,
    layer_spectra,
)
from gaugelab.optim import GaugeError, find_gauges, verify_gauges

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the older `weight_norm`
WIDTH = 6
X = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


def measurements(model, x):
    """What each probe says, in plain values."""
    gauges = find_gauges(model, x, logits=True)
    verify_gauges(model, x, gauges, logits=True)
    spectrum = fisher_spectrum(model, x, top_k=2, trace_samples=2, gauges=gauges)
    density = fisher_density(model, x, steps=3, vectors=1, chunk_size=7)[0]
    layers = layer_spectra(model, x, samples=3, gauges=gauges)
    return {
        "gauges": sorted(gauge.kind for gauge in gauges),
        "fisher": [*spectrum.eigenvalues.tolist(), spectrum.trace, *density.tolist()],
        "layers": [[v.tolist() for v in vars(layer).values()] for layer in layers.values()],
    }


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Around(nn.Module):
    """A residual block, which `run(block, x)` computes."""

    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.stem = run, linear()
        self.block = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 9), nn.ReLU(), nn.Linear(9, WIDTH)
        )
        self.head = nn.Linear(WIDTH, 3)
        nn.init.uniform_(self.block[0].weight, 0.3, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.run(self.block, x))


# Random graphs


@dataclass
class Tally:
    calls: int = 0


class Restless(nn.Module):
    """Changes all that it can in a forward pass, and its output depends on those changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("same_count", self.count)
        self.gain = nn.Parameter(torch.full((WIDTH,), 2.0))
        self.running = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.plain, self.array, self.tally = torch.zeros(()), np.zeros(1), Tally()
        self.log, self.rng = {"calls": [], "recent": deque(maxlen=99)}, torch.Generator()

    def forward(self, x):
        self.count += 1
        self.plain += 1
        self.array += 1
        self.tally.calls += 1
        self.running.data += 1
        self.gain.data.clamp_(max=1.5)
        for entries in self.log.values():
            entries.append(0)
        if not hasattr(self, "late"):
            self.register_buffer("late", torch.rand((), generator=self.rng))
            self.helper = nn.Identity()
            self.helper.register_forward_hook(lambda *_: None)
        assert self.same_count == self.count
        changes = self.count + self.plain + self.array[0] + self.tally.calls + self.running
        noise = np.random.rand() + random.random() + torch.rand(()) + self.late
        return x * self.gain + 0.01 * (changes + sum(map(len, self.log.values())) + noise)


COMPUTED = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "older weight_norm": nn.utils.weight_norm,
    "older spectral_norm": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


class Graph(LightningModule):
    """Nodes that read any earlier node, through layers that may be reused, tied or renamed."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        plain, self.nodes, self.edges = [linear()], nn.ModuleList(), []
        self.first = plain[0]
        for position in range(rng.randint(3, 6)):
            kind = rng.choice(["new", "reused", "tied", "computed", "norm", "restless", "nested"])
            layer = linear()
            if kind == "new":
                plain.append(layer)
            elif kind == "reused":
                layer = rng.choice([*plain, *self.nodes])
            elif kind == "tied":
                layer.weight = rng.choice(plain).weight
            elif kind == "computed":
                layer = rng.choice([*COMPUTED.values()])(layer)
            elif kind == "norm":
                layer = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)).train(
                    rng.random() < 0.7
                )
            elif kind == "restless":
                layer = Restless()
            else:
                layer = nn.Sequential(rng.choice(plain), nn.ReLU(), layer)
            self.nodes.append(layer)
            may_recompute = kind in ("new", "tied", "nested")
            self.edges.append(
                (
                    rng.randint(0, position),
                    rng.choice([None, False, True]) if may_recompute else None,
                )
            )
        self.alias, self.head = rng.choice([*plain, *self.nodes]), nn.Linear(WIDTH, 3)

    def forward(self, x):
        values = [self.first(x)]
        for layer, (source, reentrant) in zip(self.nodes, self.edges, strict=True):
            run = (
                layer if reentrant is None else partial(checkpoint, layer, use_reentrant=reentrant)
            )
            values.append(values[-1] + run(values[source]).tanh())
        return self.head(values[-1])

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def everything(model):
    """Each tensor by identity, value and gradient; each module's flag; the random state."""
    named = {"remove_duplicate": False}
    tensors = [*model.named_parameters(**named), *model.named_buffers(**named)]
    return (
        [(n, id(t), t.data_ptr(), t.tolist(), t.requires_grad) for n, t in tensors],
        [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        [(n, id(m), m.training, sorted(vars(m))) for n, m in model.named_modules(**named)],
        (random.getstate(), torch.get_rng_state().tolist(), repr(np.random.get_state())),
    )


def seed_all():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1)


def trained(model, steps):
    optimizer = model.configure_optimizers()
    for _ in range(steps):
        optimizer.zero_grad()
        model.training_step((X, Y)).backward()
        optimizer.step()
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("seed", quick_only(range(8), range(24)))
def test_no_probe_changes_a_random_graph_or_its_training(seed):
    results = []
    for probed in (False, True):
        model = Graph(seed)
        seed_all()
        start = trained(model, seed % 2)  # with and without gradients and late buffers
        if probed:
            before = everything(model)
            assert measurements(model, X)["layers"]
            assert everything(model) == before
        results.append(trained(model, 3))
    assert start != results[0] == results[1]


class Direct(ScheduledCallback):
    def measure(self, trainer, module):
        return {"output": float(module(X).sum())}


@pytest.mark.parametrize("seed", quick_only(range(2), range(6)))
def test_no_callback_changes_the_training_of_a_random_graph(seed):
    results, fisher = [], FisherSpectrum(1, canonical=True, layers=True, every=2)
    for callbacks in ([], [fisher, GaugeDrift(every=1), Direct(every=1)]):
        model = Graph(seed)
        model.head = nn.Sequential(Restless(), model.head)
        seed_all()
        trainer = Trainer(max_steps=3, callbacks=callbacks, enable_model_summary=False, **QUIET)
        trainer.fit(model, DataLoader([(X, Y)] * 3, batch_size=None))
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


PROBES = [find_gauges, fisher_spectrum, fisher_density, layer_spectra]


@pytest.mark.parametrize("probe", PROBES)
def test_a_forward_pass_that_raises_leaves_no_trace(probe):
    def fail(block, x):
        torch.set_grad_enabled(False)
        raise KeyError("midway")

    model = nn.Sequential(Restless(), Around(fail))
    model.append(model[1].stem)
    before = everything(model)
    with pytest.raises(KeyError, match="midway"):
        probe(model, X)
    assert everything(model) == before
    assert (model[0].log["calls"], model[0].plain, model[0].tally) == ([], 0, Tally())
    assert torch.is_grad_enabled()


def test_weights_that_eval_mode_merges_are_put_back():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
                self.bias.data = self.bias.data + 0
                self.bias.requires_grad_(mode)
            return super().train(mode)

    model = nn.Sequential(Merging(WIDTH, 3))
    before = everything(model)
    layer_spectra(model, X)
    assert everything(model) == before


def test_a_model_made_in_inference_mode_with_unusual_buffers():
    with torch.inference_mode():
        model = Around()
    model.register_buffer("unset", torch.tensor(torch.nan).expand(3))
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    assert measurements(model, X) == measurements(Around(), X)


def test_an_embedding_with_sparse_gradients():
    model, tokens = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3)), Y[:, None]
    expected = dense_eigenvalues(model, tokens)[:2]
    model[0].sparse = True
    found = fisher_spectrum(model, tokens, top_k=2).eigenvalues
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


def test_what_runs_without_gradients_counts_as_frozen():
    model, frozen = (
        Around(torch.no_grad()(lambda block, x: block(x))),
        Around(lambda b, x: b(x.detach())),
    )
    frozen.block.requires_grad_(False)
    found, expected = (fisher_spectrum(m, X, top_k=2, tolerance=1e-5) for m in (model, frozen))
    torch.testing.assert_close(found.eigenvalues, expected.eigenvalues, rtol=1e-4, atol=0)
    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(MeasurementError, match="no_grad"):
        fisher_spectrum(model, X)


# Sharing and computed weights


@pytest.mark.parametrize("how", ["module", "parameter", "list", "closure"])
def test_a_weight_used_twice_has_the_fisher_of_both_uses(how):
    def logits(weight, x):
        return F.linear(F.linear(x, weight).tanh(), weight)

    class Reference(nn.Linear):
        def forward(self, x):
            return logits(self.weight, x)

    class Twice(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.first, other = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
            self.first.weight = other.weight = weight
            self.held = [(weight,)]
            self.second = {
                "module": self.first,
                "parameter": other,
                "list": lambda x: x @ torch.stack(self.held[0])[0].T,
                "closure": lambda x: x @ weight.T,
            }[how]

        def forward(self, x):
            return self.second(self.first(x).tanh())

    reference = Reference(WIDTH, WIDTH, bias=False).double()
    model, expected = Twice(reference.weight), dense_eigenvalues(reference, X.double())[:3]
    found = fisher_spectrum(model, X.double(), top_k=3, tolerance=1e-9)
    torch.testing.assert_close(found.eigenvalues, expected)
    assert not find_gauges(model, X.double(), logits=True)
    assert model.first.weight is reference.weight


@pytest.mark.parametrize("kind", COMPUTED)
def test_a_computed_weight_is_measured_as_the_matrix_that_it_computes(kind):
    model, plain = Around().double(), Around().double()
    COMPUTED[kind](model.block[1])
    model(X.double())
    model.eval()(X.double())
    plain.block[1].weight.data = model.block[1].weight.detach().clone()
    before = everything(model.train())
    found, expected = (layer_spectra(network, X.double()) for network in (model, plain))
    assert everything(model) == before
    assert list(found) == list(expected)
    assert not found.left_out
    for name, layer in expected.items():
        torch.testing.assert_close(vars(found[name]), vars(layer))


def test_a_pruned_layer_keeps_its_gauges():
    model = Around()
    expected = measurements(model, X)["gauges"]
    prune.l1_unstructured(model.block[1], "weight", 0.3)
    assert measurements(model, X)["gauges"] == expected == ["logit_shift", "norm_scale", "rescale"]


def test_a_cached_parametrization_is_neither_used_nor_filled():
    """This is what `parametrize._cache` and `parametrize._cache_enabled` are replaced for."""
    model = Around()
    parametrizations.weight_norm(model.stem)
    expected, output = measurements(model, X), model(X)
    with parametrize.cached():
        assert measurements(model, X) == expected
        assert torch.equal(model(X), output)
        assert all(g is not None for g in torch.autograd.grad(model(X).sum(), model.parameters()))


def test_a_scripted_submodule():
    """Its `_parameters` and `_buffers` are views of C++ state, and not dicts."""
    model = Around()
    expected = fisher_spectrum(model, X, top_k=2).eigenvalues
    model.head = torch.jit.script(model.head)
    before = everything(model)
    torch.testing.assert_close(fisher_spectrum(model, X, top_k=2).eigenvalues, expected)
    assert everything(model) == before


# Checkpointing


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("form", ["once", "nested", "sequential"])
def test_checkpointing_changes_no_result(form, reentrant):
    """This is what `_checkpoint_without_reentrant_generator` (or its `_impl`) is replaced for."""
    once = partial(checkpoint, use_reentrant=reentrant)
    run = {
        "once": once,
        "nested": lambda block, x: once(partial(once, block), x),
        "sequential": lambda block, x: checkpoint_sequential(block, 2, x, use_reentrant=reentrant),
    }[form]
    model, calls = Around(run), []
    assert measurements(model, X) == measurements(Around(), X)
    model.block[1].register_forward_pre_hook(lambda *_: calls.append(0))
    model(X).sum().backward()
    assert len(calls) > 1, "training must still recompute"


def test_composable_checkpointing_changes_no_result():
    from torch.distributed._composable import checkpoint_activation

    model = Around()
    checkpoint_activation.checkpoint(model.block)
    assert measurements(model, X) == measurements(Around(), X)


def test_a_checkpoint_of_the_models_own_making_is_refused():
    class OwnCheckpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x):
            return block(x)

    with pytest.raises(GaugeError, match="through its own OwnCheckpoint,"):
        fisher_spectrum(Around(OwnCheckpoint.apply), X)


# Torch's switches


def switches():
    backends, found = torch.backends, []
    for read in (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ):
        try:
            found.append(read())
        except RuntimeError:  # the older and the newer switch disagree
            found.append(None)
    owners = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    flags = (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cuda.flash_sdp_enabled())
    return [
        *found,
        *(o.fp32_precision for o in owners),
        *flags,
        torch.are_deterministic_algorithms_enabled(),
    ]


@pytest.fixture
def _default_switches_afterwards():
    yield
    backends = torch.backends
    torch.set_float32_matmul_precision("highest")
    for owner in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
        owner.fp32_precision = "none"
    backends.cudnn.allow_tf32, backends.cudnn.benchmark = True, False
    backends.cuda.enable_flash_sdp(True)
    torch.use_deterministic_algorithms(False)


@contextmanager
def reads():
    assert None not in switches()
    yield


@contextmanager
def sets_for_good():
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.enable_flash_sdp(False)
    torch.use_deterministic_algorithms(True)
    assert torch.get_float32_matmul_precision() == "medium"
    yield


USES = {
    "reads": reads,
    "sets": sets_for_good,
    "cudnn.flags": partial(torch.backends.cudnn.flags, enabled=False),
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
}
CALLERS = {
    "default": lambda: None,
    "older": partial(torch.set_float32_matmul_precision, "high"),
    "newer": partial(setattr, torch.backends, "fp32_precision", "tf32"),
}


@pytest.mark.usefixtures("_default_switches_afterwards")
@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("use", USES)
def test_a_model_may_use_torchs_switches(use, caller):
    def run(block, x):
        with USES[use]():
            return block(x)

    expected = measurements(Around(), X)
    CALLERS[caller]()
    before = switches()
    assert measurements(Around(run), X) == expected
    assert switches() == before


def test_a_model_that_needs_its_autocast_keeps_it():
    def run(block, x):
        with torch.autocast("cpu", torch.bfloat16):
            return block[1:](block[0](x).bfloat16())

    found, expected = (fisher_spectrum(m, X, top_k=1).eigenvalues for m in (Around(run), Around()))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


def test_a_model_that_asks_for_fused_attention():
    def attend(context, block, x):
        with context():
            heads = block(x).view(-1, 1, 3, 2)
            return F.scaled_dot_product_attention(heads, heads, heads).flatten(1)

    contexts = (partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION), nullcontext)
    found, expected = (measurements(Around(partial(attend, c)), X) for c in contexts)
    assert found == expected


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_run_without_cudnn(kind):
    from torch.overrides import TorchFunctionMode

    class Recurrent(kind):
        def forward(self, x):
            return super().forward(x)[0]

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.lstm, torch.gru, torch.rnn_tanh):
                with_cudnn.append(torch.backends.cudnn.enabled)
            return func(*args, **kwargs or {})

    model, with_cudnn = Recurrent(2, 3, batch_first=True), []
    expected = dense_eigenvalues(model, X.view(12, 3, 2).double())[:2]
    with Watch():
        found = fisher_spectrum(model, X.view(12, 3, 2), top_k=2).eigenvalues
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    assert set(with_cudnn) == {False}
    assert torch.backends.cudnn.enabled


# Odd layers


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.head = nn.ModuleList(linear() for _ in range(3)), nn.Linear(WIDTH, 3)

    def forward(self, x):
        mixed = torch.zeros(x.shape)  # in float32, whatever x is
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where((x[:, 0] > 0) == number)  # the third gets none
            mixed.index_add_(0, rows, expert(x[rows]))
        return self.head(mixed)


@pytest.mark.parametrize("chunk_size", [1, 12])
def test_an_idle_expert_is_left_out_by_name(chunk_size):
    model = Experts()
    with pytest.warns(UserWarning, match=r"experts\.2 \(not called on any row"):
        found = layer_spectra(model, X, chunk_size=chunk_size)
    assert list(found) == ["experts.0", "experts.1", "head"]
    alone = nn.Sequential(model.experts[1], model.head)
    torch.testing.assert_close(
        vars(found["experts.1"]), vars(layer_spectra(alone, X[X[:, 0] > 0])["0"])
    )


def test_odd_layers_are_left_out_and_the_others_measured():
    class Pair(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.keyword, self.pair = linear(), linear(), Pair(WIDTH, WIDTH)
            self.unused, self.overflowing = linear(), linear()
            self.wide = nn.Linear(WIDTH, 5000)

        def forward(self, x):
            with torch.no_grad():
                x = self.frozen(x)
            x = self.keyword(input=self.pair(x)[0])
            return self.wide(x + self.overflowing(x.detach() / 0).nan_to_num(0, 0, 0))[:, :3]

    with pytest.warns(UserWarning, match="leave out frozen"):
        found = layer_spectra(Odd(), X)
    assert list(found) == ["keyword"]
    assert sorted(found.left_out) == ["frozen", "overflowing", "pair", "unused", "wide"]


@pytest.mark.filterwarnings("error")
def test_torchs_own_attention_is_left_out_without_a_warning():
    found = layer_spectra(nn.TransformerEncoderLayer(2, 1, 4, batch_first=True), X.view(12, 3, 2))
    assert (list(found), list(found.left_out)) == (
        ["linear1", "linear2"],
        ["self_attn", "self_attn.out_proj"],
    )
