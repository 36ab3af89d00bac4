"""What every optimizer must do, with every option."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from marks import quick_only
from torch import nn
from twins import (
    TARGETS,
    TOKENS,
    gauges_of,
    log_probabilities,
    loss_of,
    same_weights,
    train,
    transformer,
    twin_gap,
)

from gaugelab.callbacks.measures.drift import drift, origin, positions
from gaugelab.optim import (
    DDCAdam,
    DDCKronMuon,
    DDCMuon,
    DDCShampoo,
    GaugeWarning,
    WarmupDecay,
    find_gauges,
    param_groups,
)

BASES = [DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon]
OPTIONS = {
    "default": {},
    "head_scalar": {"rotation": "head_scalar"},
    "head_matrix": {"rotation": "head_matrix"},
    "body_frame_topk": {"rotation": "body_frame_topk"},
    "log_norm": {"scale_step": "log_norm"},
    "vertical_sgd": {"vertical": "sgd"},
    "vertical_adam": {"vertical": "adam"},
    "clipped": {"max_grad_norm": 0.1},
}
MODELS = {
    "layer_norm": {},
    "rope_swiglu": {"norm": "rms", "positions": "rope", "activation": "swiglu"},
    "squared_relu": {"norm": "rms", "activation": "squared_relu", "bias": False},
    "no_norm": {"norm": "none", "bias": False},
}


def cases(quick_options_of=None):
    """Every base with every option. The defaults are quick, and so are one base's options."""
    for base in BASES:
        for name, options in OPTIONS.items():
            slow = base is not quick_options_of and bool(options)
            marks = [pytest.mark.slow] * slow
            yield pytest.param((base, options), id=f"{base.__name__}-{name}", marks=marks)


@pytest.fixture(params=list(cases()))
def build(request):
    base, options = request.param
    return partial(base, lr=3e-3, weight_decay=0.1, **options)


# The matrix rules share the code of the options with Adam.
with_quick_options = pytest.mark.parametrize("build", list(cases(DDCAdam)), indirect=True)


def fitted(build, model):
    return build(param_groups(model), gauges_of(model))


def mode_drift(gauges, start):
    found = drift(start, positions(gauges))
    return max(value for kind, value in found.items() if "rotation" not in kind)


@pytest.mark.parametrize("model", quick_only(["layer_norm"], MODELS))
@with_quick_options
def test_twins_agree(build, model):
    assert twin_gap(transformer(**MODELS[model]), build) < 1e-9


@pytest.mark.parametrize("model", quick_only(["layer_norm"], MODELS))
def test_twins_part_under_adamw_but_not_under_ddc_with_clipping(model):
    def adamw(groups, gauges):
        return torch.optim.AdamW(groups, lr=3e-3)

    assert twin_gap(transformer(**MODELS[model]), adamw) > 1e-2
    assert twin_gap(transformer(**MODELS[model]), partial(DDCAdam, max_grad_norm=0.1)) < 1e-9


def test_twins_agree_from_an_orthogonal_start(build):
    model = transformer()
    for parameter in model.blocks.parameters():
        if parameter.ndim == 2:
            nn.init.orthogonal_(parameter)
    gap = twin_gap(model, build)
    if build.keywords.get("rotation") == "body_frame_topk" and build.func is DDCAdam:
        assert gap > 1e-4  # the one inexact option, as the manual says
    elif build.keywords.get("rotation") != "body_frame_topk":
        assert gap < 1e-9
    else:  # only the biases use Adam's coordinates
        assert gap > 1e-7


@with_quick_options
def test_modes_are_held(build):
    model = transformer()
    optimizer = fitted(build, model)
    start = origin(positions(optimizer.gauges))
    before = float(loss_of(model).detach())
    assert train(model, optimizer, 12) < before
    assert mode_drift(optimizer.gauges, start) < 1e-13


def test_closure_is_run_and_its_loss_returned(build):
    a = transformer()
    b = copy.deepcopy(a)
    expected = loss_of(a).item()

    def closure():
        loss = loss_of(a)
        loss.backward()
        return loss

    assert fitted(build, a).step(closure).item() == expected
    train(b, fitted(build, b), 1)
    assert same_weights(a, b)


def test_groups_have_their_own_rates_and_follow_a_scheduler(build):
    a = transformer()
    b = copy.deepcopy(a)
    scheduled, by_hand = fitted(build, a), fitted(build, b)
    factors = [lambda t: 0.5**t, lambda t: 0.0, lambda t: 2.0]  # hidden, embedding, vector
    scheduler = torch.optim.lr_scheduler.LambdaLR(scheduled, factors)
    embedding = a.embedding.weight.detach().clone()
    for step in range(3):
        train(a, scheduled, 1)
        scheduler.step()
        for group, factor in zip(by_hand.param_groups, factors, strict=True):
            group["lr"] = 3e-3 * factor(step)
        train(b, by_hand, 1)
    assert same_weights(a, b)
    assert torch.equal(a.embedding.weight, embedding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@with_quick_options
def test_saved_state_continues_bit_for_bit(build, dtype):
    build = partial(build, tolerance=1.0)  # activations in bfloat16 are rough on so small a model
    unbroken = transformer(dtype)
    optimizer = fitted(build, unbroken)
    train(unbroken, optimizer, 7)
    resumed, file = copy.deepcopy(unbroken), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    train(unbroken, optimizer, 6)  # across the refresh at step 11

    file.seek(0)
    restored = fitted(build, resumed)
    restored.load_state_dict(torch.load(file, weights_only=True))
    tensors = [x for state in restored.state.values() for x in state.values() if torch.is_tensor(x)]
    assert {tensor.dtype for tensor in tensors if tensor.is_floating_point()} == {torch.float32}
    train(resumed, restored, 6)
    assert same_weights(unbroken, resumed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_with_clipping_follows_float32(build, dtype):
    build = partial(build, max_grad_norm=0.5)
    model = transformer(torch.float32, depth=1)
    exact = copy.deepcopy(model)
    optimizer, before = fitted(build, model), loss_of(model).item()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, enabled=dtype == torch.float16)
    taken = skipped = 0
    while taken < 12:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = F.cross_entropy(model(TOKENS).float(), TARGETS)
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        taken, skipped = (
            taken + (scaler.get_scale() >= scale),
            skipped + (scaler.get_scale() < scale),
        )
    assert (skipped > 0) == (dtype == torch.float16)
    expected = train(exact, fitted(build, exact), 12)
    assert before - loss_of(model).item() == pytest.approx(before - expected, rel=0.1)


def test_parameters_without_a_gradient_take_no_step(build):
    model = transformer()
    optimizer = fitted(build, model)
    train(model, optimizer, 2)
    idle = [model.position.weight, *model.blocks[0].parameters()]
    before = [parameter.detach().clone() for parameter in idle]
    loss_of(model).backward()
    for parameter in [*idle, model.blocks[1].mlp.down.weight, model.blocks[1].attention.key.weight]:
        parameter.grad = None
    optimizer.step()
    assert all(torch.equal(a, b) for a, b in zip(idle, before, strict=True))

    loss = loss_of(model).item()
    assert train(model, optimizer, 10) < loss
    counts = [optimizer.state[block.mlp.up.weight]["step"] for block in model.blocks]
    assert counts == [12, 13]


def test_twins_agree_when_gradients_come_and_go(build):
    def forgetful(groups, gauges):
        optimizer, steps = build(groups, gauges), iter(range(100))

        def drop(*_):
            parameters = [p for group in groups for p in group["params"]]
            for parameter in parameters[next(steps) % 5 :: 5]:
                parameter.grad = None

        optimizer.tolerance = float("inf")  # half a gradient is not symmetric
        optimizer.register_step_pre_hook(drop)
        return optimizer

    if "vertical" in build.keywords:
        pytest.skip("a partial gradient breaks the gauges, and these options follow it")
    assert twin_gap(transformer(depth=1), forgetful, steps=12) < 1e-9


def test_dead_units_and_negative_gains_do_no_harm(build):
    model = transformer(torch.float32)
    mlp = model.blocks[0].mlp
    with torch.no_grad():
        mlp.up.bias[:4] = -100  # never active
        mlp.up.weight[4:8] = mlp.down.weight[:, 4:8] = 0  # gone on both sides
        mlp.up.weight[8] *= 1e-25  # its square underflows
        model.blocks[0].attention.value.weight[:8] = model.blocks[0].attention.output.weight[
            :, :8
        ] = 0
        model.blocks[1].mlp_norm.weight[::2] = -1
    before = loss_of(model).item()
    assert train(model, fitted(build, model), 25) < before - 0.05
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    if build.func is DDCAdam:  # a matrix rule mixes round-off into them, which then grows
        assert not mlp.down.weight[:, 4:8].any()


ZEROED = {
    "projections": ("down.weight", "output.weight"),
    "gains": ("mlp_norm.weight", "attention_norm.weight"),
    "head": ("head.weight",),
}


@pytest.mark.parametrize("zeroed", quick_only(["projections"], ZEROED))
def test_zero_initialised_blocks_learn_as_well_as_under_adamw(build, zeroed):
    """Against AdamW's own loss, with a rate for each base that gives steps of AdamW's size."""
    model = transformer(torch.float32, depth=1)
    for name, parameter in model.named_parameters():
        if name.endswith(ZEROED[zeroed]):
            nn.init.zeros_(parameter)
    baseline = copy.deepcopy(model)
    start = loss_of(model).item()

    def annealed(model, optimizer):  # at a constant rate, any of them spikes once it has memorised
        schedule = WarmupDecay(optimizer, total_steps=80)
        for _ in range(80):
            loss = train(model, optimizer, 1)
            schedule.step()
        return loss

    expected = annealed(baseline, torch.optim.AdamW(param_groups(baseline), 1e-2, weight_decay=0.1))
    # The matrix rules, and `log_norm` with its factor |W|, take shorter steps at one nominal rate.
    like_adamw = build.func is DDCAdam and "scale_step" not in build.keywords
    rate = 1e-2 if like_adamw else 3e-2
    found = annealed(model, fitted(partial(build, lr=rate), model))
    assert start - found > 0.95 * (start - expected)
    assert max(parameter.abs().max() for parameter in model.parameters()) < 10


@pytest.mark.parametrize("base", BASES)
def test_fused_and_separate_projections_get_equal_updates(base):
    class Fused(nn.Module):
        def __init__(self, separate):
            super().__init__()
            layers = (separate.query, separate.key, separate.value)
            self.qkv, self.output = nn.Linear(16, 48, dtype=torch.float64), separate.output
            self.qkv.weight.data = torch.cat([layer.weight.data for layer in layers])
            self.qkv.bias.data = torch.cat([layer.bias.data for layer in layers])

        def forward(self, x, *_):
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return self.output(mixed.transpose(1, 2).flatten(2))

    separate = transformer(tuned=False)
    fused = copy.deepcopy(separate)
    for block in fused.blocks:
        block.attention = Fused(block.attention)
    for model in (separate, fused):
        train(model, fitted(partial(base, lr=1e-2), model), 12)
    torch.testing.assert_close(
        log_probabilities(fused), log_probabilities(separate), rtol=0, atol=1e-10
    )


PENALTIES = {
    "rescale": lambda model: 1e-3 * model.blocks[0].mlp.up.weight.abs().sum(),
    "logit_shift": lambda model: 1e-2 * model(TOKENS).logsumexp(-1).square().mean(),
}


@pytest.mark.parametrize("kind", PENALTIES)
def test_a_loss_that_breaks_a_frozen_gauge_is_noticed_once(kind):
    model = transformer(torch.float32)
    optimizer = DDCAdam(model.parameters(), gauges_of(model).only(kind))
    with pytest.warns(GaugeWarning, match=f"along a {kind} gauge") as caught:
        train(model, optimizer, 25, lambda model: loss_of(model) + PENALTIES[kind](model))
    assert len(caught) == 1


@pytest.mark.parametrize("vertical", ["sgd", "adam"])
def test_vertical_modes_descend_a_loss_that_breaks_the_gauge(vertical):
    """The penalty is least where the two sides have equal norms, which `frozen` cannot reach."""
    inputs, results = torch.randn(32, 4, dtype=torch.float64), {}
    start = nn.Sequential(nn.Linear(4, 6, bias=False), nn.ReLU(), nn.Linear(6, 1)).double()
    start[0].weight.data *= 5
    start[2].weight.data /= 5

    def loss(model):
        penalty = model[0].weight.square().sum() + model[2].weight.square().sum()
        return F.mse_loss(model(inputs), inputs[:, :1].relu()) + 0.03 * penalty

    for mode in ("frozen", vertical):
        model = copy.deepcopy(start)
        optimizer = DDCAdam(model.parameters(), find_gauges(model, inputs), lr=2e-2, vertical=mode)
        with warnings.catch_warnings(action="ignore", category=GaugeWarning):
            results[mode] = train(model, optimizer, 400, loss)
    assert results[vertical] < 0.8 * results["frozen"]
