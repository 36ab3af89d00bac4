"""Small models and a plain training loop, shared by the optimizer tests."""

import copy

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gaugelab.lightning_modules.networks import Transformer, TransformerConfig
from gaugelab.optim import find_gauges, param_groups

_rng = torch.Generator().manual_seed(0)
TOKENS = torch.randint(11, (64, 4), generator=_rng)
TARGETS = torch.randint(11, (64,), generator=_rng)


def transformer(dtype=torch.float64, **options):
    shape = {"depth": 2, "width": 16, "heads": 2, "mlp_ratio": 2, "norm": "layer", "bias": True}
    return Transformer(11, 4, 11, TransformerConfig(**shape | options)).to(dtype)


def gauges_of(model):
    return find_gauges(model, TOKENS[:2], logits=True)


def loss_of(model):
    return F.cross_entropy(model(TOKENS), TARGETS)


def train(model, optimizer, steps, loss=loss_of):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    with torch.no_grad():
        return float(loss(model))


def log_probabilities(model):
    return model(TOKENS).log_softmax(-1).detach()


def twin_gap(model, build, steps=50, gauges=None, loss=loss_of, outputs=log_probabilities):
    """Train two copies from different points of one orbit, and return how far they end apart.

    `build(groups, gauges)` makes the optimizer.
    """
    gauges = gauges_of(model) if gauges is None else gauges
    twin, twin_gauges = copy.deepcopy((model, gauges))
    for gauge in twin_gauges:
        gauge.randomize_()
    start = outputs(model)
    torch.testing.assert_close(outputs(twin), start, rtol=0, atol=1e-11)
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    assert max((a - b).abs().max() for a, b in pairs) > 0.05, "the twins must start apart"

    for copy_, its_gauges in ((model, gauges), (twin, twin_gauges)):
        train(copy_, build(param_groups(copy_), its_gauges), steps, loss)
    assert (outputs(model) - start).abs().max() > 1e-3, "training must change the function"
    return float((outputs(model) - outputs(twin)).abs().max())


def same_weights(a, b):
    return all(torch.equal(p, q) for p, q in zip(a.parameters(), b.parameters(), strict=True))


class Operations(TorchDispatchMode):
    """The `names` of all operations, and of the `launches` that would be work for a device."""

    def __init__(self):
        super().__init__()
        self.names, self.launches = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(name := func.overloadpacket.__name__)
        is_free = func.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh")
        if func.namespace == "aten" and not is_free:
            self.launches.append(name)
        return func(*args, **(kwargs or {}))
