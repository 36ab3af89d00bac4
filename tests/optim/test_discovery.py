"""Discovery claims nothing false, and leaves no trace."""

import copy
import random
from collections import Counter
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from marks import quick_only
from torch import nn
from twins import TOKENS, gauges_of, log_probabilities, loss_of, transformer, twin_gap

from gaugelab.optim import DDCAdam, GaugeError, GaugeWarning, find_gauges, verify_gauges
from gaugelab.optim.gauges import (
    Cut,
    inputs,
    logit_shift,
    norm_scale,
    outputs,
    rescale,
    rope_rotation,
    rotation,
)
from gaugelab.optim.isolation.operations import Precision, ReferenceKernels


def kinds(gauges):
    return Counter(gauge.kind for gauge in gauges)


@pytest.mark.parametrize("seed", quick_only(range(4), range(16)))
def test_random_transformers(seed):
    rng = random.Random(seed)
    heads, depth = rng.choice([1, 2, 3]), rng.choice([1, 2, 3])
    options = {
        "norm": rng.choice(["none", "layer", "rms"]),
        "activation": rng.choice(["relu", "squared_relu", "gelu", "swiglu"]),
        "positions": rng.choice(["learned", "rope"]),
        "bias": rng.random() < 0.5,
        "tuned": rng.random() < 0.5,
        "mlp_ratio": rng.choice([1, 2, 4]),
    }
    model = transformer(depth=depth, heads=heads, width=heads * rng.choice([4, 6, 8]), **options)
    rope = options["positions"] == "rope"
    assert kinds(gauges_of(model)) == +Counter(
        logit_shift=1,
        rescale=depth * (options["activation"] != "gelu"),
        norm_scale=(2 * depth + 1) * (options["norm"] != "none"),
        rotation=depth * (2 - rope),
        rope_rotation=depth * rope,
    )
    assert twin_gap(model, DDCAdam, steps=12) < 1e-9


HOMOGENEOUS = (nn.ReLU, nn.LeakyReLU)
OTHERS = (nn.ReLU6, nn.GELU, nn.SiLU, nn.Tanh, nn.Hardtanh, nn.ELU, nn.Softplus)


@pytest.mark.parametrize("seed", range(16))
def test_random_chains(seed):
    rng = random.Random(seed)
    widths = [rng.randint(5, 12) for _ in range(rng.randint(2, 5))]
    activations = [rng.choice(rng.choice([HOMOGENEOUS, OTHERS])) for _ in widths[1:]]
    layers, expected = [], Counter(logit_shift=1)
    for before, after, activation in zip(widths, widths[1:], activations, strict=False):
        if normed := rng.random() < 0.3:
            layers.append(nn.LayerNorm(before))
        layers += [nn.Linear(before, after, bias=rng.random() < 0.7), activation()]
        expected["norm_scale"] += normed
    layers.append(nn.Linear(widths[-1], 3))
    pairs = pairwise(layers)
    expected["rescale"] = sum(
        isinstance(a, HOMOGENEOUS) and isinstance(b, nn.Linear) for a, b in pairs
    )
    model, x = nn.Sequential(*layers).double(), torch.randn(32, widths[0]).double()

    gauges, targets = find_gauges(model, x, logits=True), torch.randint(3, (32,))
    assert kinds(gauges) == +expected
    gap = twin_gap(
        model,
        DDCAdam,
        20,
        gauges,
        lambda model: F.cross_entropy(model(x), targets),
        lambda model: model(x).log_softmax(-1).detach(),
    )
    assert gap < 1e-9


@pytest.mark.parametrize("activation", quick_only(["relu"], ["relu", "squared_relu", "swiglu"]))
def test_deep_stacks_without_norms(activation):
    model = transformer(depth=48, norm="none", activation=activation)
    assert kinds(gauges_of(model)) == {"logit_shift": 1, "rescale": 48, "rotation": 96}


@pytest.mark.parametrize(("activation", "count"), [(nn.ReLU, 30), (nn.ReLU6, 0)])
def test_deep_plain_chains(activation, count):
    layers = [layer for _ in range(30) for layer in (nn.Linear(32, 32), activation())]
    assert len(find_gauges(nn.Sequential(*layers, nn.Linear(32, 2)), torch.randn(4, 32))) == count


class SlowRope(nn.Module):
    """Interleaved planes, the last three of which turn by under 1e-6 a position."""

    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        angles = torch.arange(x.shape[1])[:, None] * torch.tensor([1, 1e-6, 3e-7, 1e-7])
        turns = torch.polar(torch.ones_like(angles), angles)
        q, k = (torch.view_as_complex(f(x).unflatten(-1, (4, 2))) * turns for f in (self.q, self.k))
        return (q @ k.conj().mT).real.softmax(-1) @ x


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_slow_rope_planes_are_not_taken_for_free_ones(dtype):
    (gauge,) = find_gauges(SlowRope(), torch.randn(2, 4, 8), dtype=dtype)
    assert (gauge.kind, gauge.dimension) == ("rope_rotation", 4)


def test_what_holds_only_in_eval_mode_is_refused():
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 2))
    assert kinds(find_gauges(model, torch.randn(8, 4))) == {"rescale": 1}
    model[1].p = 0
    assert kinds(find_gauges(model, torch.randn(8, 4))) == {"rotation": 1}


def test_the_logit_shift_needs_the_callers_word():
    assert not find_gauges(transformer(), TOKENS[:2]).only("logit_shift")


def test_a_frozen_member_drops_its_gauges():
    model = transformer(depth=1)
    before = kinds(gauges_of(model))
    model.blocks[0].mlp.up.weight.requires_grad_(False)
    assert before - kinds(gauges_of(model)) == {"rescale": 1, "norm_scale": 1}


def test_an_example_that_skips_a_layer_claims_nothing_about_it():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.usual, self.rare = nn.LayerNorm(4), nn.Linear(4, 2), nn.Linear(4, 2)

        def forward(self, x):
            return (self.rare if len(x) > 100 else self.usual)(self.norm(x))

    with pytest.warns(GaugeWarning, match="rare.weight"):
        assert not find_gauges(Branching(), torch.randn(3, 4))


def test_one_token_does_not_merge_the_heads():
    with pytest.warns(GaugeWarning, match="query"):
        assert not find_gauges(transformer(), TOKENS[:2, :1]).only("rotation")
    fused = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    assert not find_gauges(fused, torch.randn(2, 1, 16)).only("rotation")


@pytest.mark.parametrize("leaky", [False, True])
def test_nested_inputs_and_outputs(leaky):
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 3)

        def forward(self, x, shift):
            hidden = self.up(x + shift["by"]).relu()
            return {"extra": (hidden if leaky else x, [None, "text"]), "logits": self.down(hidden)}

    x = torch.randn(5, 4)
    for example in [(x, {"by": x}), {"shift": {"by": x}, "x": x}]:
        found = kinds(find_gauges(Nested(), example, logits=True))
        assert found == +Counter(logit_shift=1, rescale=int(not leaky))


def test_compiled_and_ddp_wrapped_models():
    model = transformer(torch.float32)
    expected = repr(gauges_of(model))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert repr(gauges_of(wrapped)) == expected
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu")], ids=repr
)
def test_the_callers_modes_change_nothing(context):
    model = transformer(torch.bfloat16)
    with context():
        assert len(gauges_of(model)) == 12


def test_nothing_is_disturbed():
    class Caching(nn.Identity):
        def forward(self, x):
            self.cached = x * random.random()
            return x

    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(), Caching())
    model.append(nn.Linear(6, 2))[3].eval()
    x = torch.randn(8, 4)
    model(x).sum().backward()

    def state():
        grads = [parameter.grad.clone() for parameter in model.parameters()]
        return copy.deepcopy(model.state_dict()), grads, torch.get_rng_state(), x.clone()

    before, python_state, cached = state(), random.getstate(), model[4].cached
    assert kinds(find_gauges(model, x)) == {"norm_scale": 1}
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_state
    assert model[4].cached is cached
    assert [layer.training for layer in model] == [True, True, True, False, True, True]


def test_randomize_moves_the_weights_and_not_the_function():
    model = transformer(positions="rope")
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    expected, gauges = log_probabilities(model), gauges_of(model)
    assert len(kinds(gauges)) == 5
    for gauge in gauges:
        before = [block.parameter.clone() for block in gauge.blocks]
        gauge.randomize_()
        assert all(
            (b.parameter - w).norm() > 0.01 for b, w in zip(gauge.blocks, before, strict=True)
        )
        torch.testing.assert_close(log_probabilities(model), expected, rtol=0, atol=1e-12)


def test_the_dimensions_are_dead_directions_of_the_jacobian():
    model = nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)).double()
    x = torch.randn(400, 4).double()
    nn.init.zeros_(model[1].bias)  # so that every unit switches somewhere in the data
    jacobian = torch.func.jacrev(lambda w: torch.func.functional_call(model, w, x).log_softmax(-1))(
        dict(model.named_parameters())
    )
    flat = torch.cat([part.flatten(0, 1).flatten(1) for part in jacobian.values()], 1)
    dead = flat.shape[1] - torch.linalg.matrix_rank(flat)
    assert sum(gauge.dimension for gauge in find_gauges(model, x, logits=True)) == dead == 15


def test_the_table():
    assert repr(gauges_of(transformer(depth=1, norm="none", bias=False))).splitlines() == [
        "kind           dimension  moves",
        "rotation              56  blocks.0.attention.query, blocks.0.attention.key",
        "rotation              56  blocks.0.attention.value, blocks.0.attention.output",
        "rescale               32  blocks.0.mlp.up, blocks.0.mlp.down",
        "logit_shift           16  head",
        "4 gauges, 160 dead directions, 90% of the parameters",
    ]


def test_gauges_stated_by_hand_are_verified():
    model = transformer(depth=1, positions="rope", activation="squared_relu")
    block, attention = model.blocks[0], model.blocks[0].attention
    queries, keys = outputs(attention.query), outputs(attention.key)
    true = [
        logit_shift(outputs(model.head)),
        norm_scale(outputs(block.mlp_norm), inputs(block.mlp.up)),
        rescale(outputs(block.mlp.up), inputs(block.mlp.down), degree=2),
        rotation(outputs(attention.value), inputs(attention.output), head_dim=8),
        rope_rotation(queries, keys, head_dim=8),
    ]
    verified = verify_gauges(model, TOKENS[:2], true, logits=True)
    assert twin_gap(model, DDCAdam, 12, verified, loss_of) < 1e-9

    false = [
        rotation(queries, keys, head_dim=8),
        rope_rotation(queries, keys, head_dim=8, interleaved=True),
        rescale(outputs(block.mlp.up), inputs(block.mlp.down)),
        norm_scale(outputs(block.attention_norm), inputs(attention.query)),
    ]
    for gauge in false:
        with pytest.raises(GaugeError, match=f"The {gauge.kind} gauge on .* changes"):
            verify_gauges(model, TOKENS[:2], [true[0], gauge], logits=True)
    with pytest.raises(GaugeError, match="same channels"):
        DDCAdam(
            model.parameters(),
            [true[3], rescale(outputs(attention.value), inputs(attention.output))],
        )


def test_hand_stated_shapes_are_checked():
    a, b = nn.Linear(4, 6), nn.Linear(5, 2)
    with pytest.raises(GaugeError, match="differ in channels"):
        rescale(outputs(a), inputs(b))
    with pytest.raises(GaugeError, match="heads of 4"):
        rotation(outputs(a), outputs(a), head_dim=4)
    with pytest.raises(GaugeError, match="does not fit"):
        logit_shift(outputs(a, Cut(0, 7)))


@pytest.mark.parametrize("autocast", [False, True])
def test_an_operation_that_runs_out_of_memory_is_not_tried_in_less_precision(autocast):
    def product(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(product, (x,), x)
        if not torch.is_autocast_enabled("cpu") if autocast else x.dtype == torch.float64:
            raise torch.OutOfMemoryError
        return x

    mode = ReferenceKernels({}) if autocast else Precision(torch.float64, fallback=torch.float32)
    with torch.autocast("cpu", enabled=autocast), mode, pytest.raises(torch.OutOfMemoryError):
        product(torch.ones(2))
