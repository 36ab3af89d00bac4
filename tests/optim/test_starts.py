"""Starts at which one side of a gauge is zero or tiny, and pretrained gains."""

import copy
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
    GaugeError,
    WarmupDecay,
    canonical_weights,
    find_gauges,
    param_groups,
)
from gaugelab.optim.gauges import inputs, outputs, rescale

LAYERS = {
    "outputs": ("down.weight", "output.weight"),
    "head": ("head.weight",),
    "gains": ("mlp_norm.weight", "attention_norm.weight"),
}
STARTS = [(layers, scale) for layers in LAYERS for scale in (0.0, 1e-5)] + [("lora", 0.0)]


class LoRA(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, dtype = frozen, frozen.weight.dtype
        self.first = nn.Linear(frozen.in_features, 8, bias=False, dtype=dtype)
        self.second = nn.Linear(8, frozen.out_features, bias=False, dtype=dtype)
        nn.init.zeros_(self.second.weight)

    def forward(self, x):
        return self.frozen(x) + self.second(self.first(x))


def started(layers, scale, dtype):
    model = transformer(dtype, depth=1)
    if layers == "lora":
        mlp = model.requires_grad_(False).blocks[0].mlp
        mlp.up, mlp.down = LoRA(mlp.up), LoRA(mlp.down)
    for name, parameter in model.named_parameters():
        if name.endswith(LAYERS.get(layers, ())):
            parameter.data.mul_(scale)
    return model


@pytest.mark.parametrize("base", quick_only([DDCAdam], [DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon]))
@pytest.mark.parametrize(("layers", "scale"), STARTS)
def test_twins_agree(base, layers, scale):
    build = partial(base, lr=3e-3, weight_decay=0.1)
    assert twin_gap(started(layers, scale, torch.float64), build) < 1e-9


def test_twins_agree_along_the_scales_of_a_fresh_lora_pair():
    """Discovery gives a pair its rotations, which cannot be held together with these."""
    model = started("lora", 0.0, torch.float64)
    pairs = (model.blocks[0].mlp.up, model.blocks[0].mlp.down)
    gauges = [rescale(outputs(pair.first), inputs(pair.second)) for pair in pairs]
    assert twin_gap(model, partial(DDCAdam, lr=3e-3), gauges=gauges) < 1e-9


@pytest.mark.parametrize(
    "dtype", quick_only([torch.float16], [torch.float32, torch.bfloat16, torch.float16]), ids=str
)
@pytest.mark.parametrize(("layers", "scale"), STARTS)
def test_it_trains_as_well_as_under_adamw(layers, scale, dtype):
    def progress(model, optimizer):
        schedule, losses = WarmupDecay(optimizer, total_steps=100), []
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, enabled=dtype == torch.float16)
        for _ in range(100):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                losses.append(F.cross_entropy(model(TOKENS).float(), TARGETS))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        return (losses[0] - losses[-1]).item()

    model = started(layers, scale, torch.float32)
    peer = copy.deepcopy(model)
    expected = progress(peer, torch.optim.AdamW(param_groups(peer), lr=1e-2))
    assert (
        progress(model, DDCAdam(param_groups(model), gauges_of(model), lr=1e-2)) > 0.95 * expected
    )
    assert max(parameter.abs().max() for parameter in model.parameters()) < 10


def test_a_chain_of_layers_behind_a_zero_head_is_exact_and_learns():
    layers = [module for _ in range(4) for module in (nn.Linear(8, 8), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Linear(8, 3)).double(), torch.randn(64, 8).double()
    nn.init.zeros_(model[-1].weight)

    def loss(model):
        return F.cross_entropy(model(x), x[:, :3].argmax(1))

    peer = copy.deepcopy(model)
    gauges, build = find_gauges(model, x, logits=True), partial(DDCAdam, lr=1e-2)
    assert twin_gap(model, build, 50, gauges, loss, lambda m: m(x).log_softmax(1)) < 1e-9
    assert loss(model) < 0.05 + train(peer, torch.optim.AdamW(peer.parameters(), 1e-2), 50, loss)


def test_modes_are_held_at_every_step_between_refreshes():
    model = transformer()
    optimizer = DDCAdam(param_groups(model), gauges_of(model), lr=1e-2)
    start, before = origin(positions(optimizer.gauges)), loss_of(model)
    for _ in range(12):
        train(model, optimizer, 1)
        found = drift(start, positions(optimizer.gauges))
        assert max(value for kind, value in found.items() if "rotation" not in kind) < 1e-13
    assert loss_of(model) < before - 0.01


def test_small_pretrained_gains_do_not_multiply_the_rate():
    """Folded to 1, gains of a quarter would make each step four times as long."""
    model = transformer(norm="rms", bias=False)
    for gauge in gauges_of(model).only("norm_scale"):
        gain, *readers = [block.parameter.data for block in gauge.blocks]
        gain.div_(4)
        for reader in readers:
            reader.mul_(4)

    def moved(build):
        trained = copy.deepcopy(model)
        optimizer, layers = build(trained), ("up.weight", "head.weight", "query.weight")
        F.cross_entropy(trained(TOKENS), TARGETS).backward()
        for name, parameter in trained.named_parameters():
            parameter.grad.mul_(name.endswith(layers))
        optimizer.step()
        return (log_probabilities(trained) - log_probabilities(model)).norm().item()

    def ours(model, **options):
        gauges = find_gauges(model, TOKENS[:2], logits=True, **options).only("norm_scale")
        return DDCAdam(model.parameters(), gauges, lr=1e-5)

    expected = moved(lambda model: torch.optim.AdamW(model.parameters(), lr=1e-5))
    assert moved(ours) == pytest.approx(expected, rel=0.02)
    assert moved(partial(ours, gain_size=1)) == pytest.approx(4 * expected, rel=0.02)
    assert "gains of size 0.25" in gauges_of(model).summary()
    assert twin_gap(model, DDCAdam) < 1e-9
    with pytest.raises(GaugeError, match="gain_size must be positive"):
        find_gauges(model, TOKENS[:2], gain_size=0)


def test_a_wide_norm_counts_no_more_than_a_narrow_one_towards_the_gain_size():
    layers = [nn.RMSNorm(16), nn.Linear(16, 256), nn.Tanh(), nn.RMSNorm(256), nn.Linear(256, 3)]
    nn.init.constant_(layers[0].weight, 1 / 4)
    nn.init.constant_(layers[3].weight, 4)
    gauges = find_gauges(nn.Sequential(*layers), torch.randn(8, 16)).only("norm_scale")
    assert [gauge.action.gain_size for gauge in gauges] == [1, 1]


@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_two_copies_of_one_function_have_equal_canonical_weights(positions):
    model = transformer(positions=positions)
    gauges = gauges_of(model)
    twin_gauges = copy.deepcopy(gauges)
    for gauge in twin_gauges:
        gauge.randomize_()
    ours, theirs = (list(canonical_weights(g).values()) for g in (gauges, twin_gauges))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)
