"""The optimizer's one state, through changes of gauges, of parameters and of optimizer."""

import copy
import io

import pytest
import torch
from twins import gauges_of, log_probabilities, loss_of, same_weights, train, transformer

from gaugelab.optim import DDCAdam, DDCMuon, GaugeError, param_groups


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return file.getvalue()


def load(optimizer, data):
    optimizer.load_state_dict(torch.load(io.BytesIO(data), weights_only=True))


def feed(optimizer, model, grads, steps):
    for _ in range(steps):
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad.clone() if parameter.requires_grad else None
        optimizer.step()


def scrambled():
    """A model far from its canonical point, its gauges, and one gradient."""
    model = transformer()
    gauges = gauges_of(model)
    for gauge in gauges:
        gauge.randomize_()
    return model, gauges, torch.autograd.grad(loss_of(model), list(model.parameters()))


CHANGES = {
    "gauges are dropped": ("all", "none"),
    "gauges are added": ("none", "all"),
    "only the scales stay": ("all", "scales"),
    "rotations are added": ("scales", "all"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_first_moments_survive_a_change_of_gauges(change):
    """At rate 0 and under one gradient g, the mean after t steps is `(1 - 0.9^t) g`."""
    model, gauges, grads = scrambled()
    sets = {"all": gauges, "none": [], "scales": gauges.only("rescale", "norm_scale")}
    optimizer = DDCAdam(model.parameters(), lr=0.0)
    for name in (*CHANGES[change], "none"):
        optimizer.gauges = sets[name]
        feed(optimizer, model, grads, 3)
    means = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
    torch.testing.assert_close(means, [(1 - 0.9**9) * grad for grad in grads], rtol=0, atol=1e-12)


def test_freezing_the_keys_takes_the_queries_moments_out_of_their_basis():
    model, gauges, grads = scrambled()
    optimizer = DDCAdam(model.parameters(), gauges.only("rotation"), lr=0.0)
    feed(optimizer, model, grads, 3)
    attention = model.blocks[0].attention
    attention.key.requires_grad_(False)
    feed(optimizer, model, grads, 3)
    grad = dict(zip(model.parameters(), grads, strict=True))[attention.query.weight]
    mean = optimizer.state[attention.query.weight]["exp_avg"]
    torch.testing.assert_close(mean, (1 - 0.9**6) * grad, rtol=0, atol=1e-12)


@pytest.mark.parametrize("first", [torch.optim.AdamW, lambda p, lr: DDCAdam(p, [], lr=lr)])
def test_a_state_without_gauges_is_converted_under_them(first):
    """Under one gradient, a scale's conversion is exact: as if the gauges had always been there."""
    model, gauges, grads = scrambled()
    peer, peer_gauges = copy.deepcopy((model, gauges))
    earlier = first(model.parameters(), lr=0.0)
    feed(earlier, model, grads, 20)
    ours = DDCAdam(model.parameters(), gauges.only("rescale", "norm_scale"))
    load(ours, saved(earlier))
    always = DDCAdam(peer.parameters(), peer_gauges.only("rescale", "norm_scale"), lr=0.0)
    feed(always, peer, grads, 20)
    before = log_probabilities(model)
    for optimizer, its_model in ((ours, model), (always, peer)):
        optimizer.param_groups[0]["lr"] = 1e-2
        feed(optimizer, its_model, grads, 1)
    assert (log_probabilities(model) - before).abs().max() > 0.01
    torch.testing.assert_close([*model.parameters()], [*peer.parameters()], rtol=0, atol=1e-9)


def test_adamws_state_continues_as_adamw_without_gauges():
    model = transformer(norm="rms", bias=False)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-2)
    train(model, adamw, 5)
    ours = copy.deepcopy(model)
    load(optimizer := DDCAdam(ours.parameters(), []), saved(adamw))
    train(model, adamw, 5)
    train(ours, optimizer, 5)
    torch.testing.assert_close([*ours.parameters()], [*model.parameters()], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda p: torch.optim.SGD(p, momentum=0.9), "belongs to another optimizer"),
        (lambda p: torch.optim.AdamW(p, amsgrad=True), "amsgrad"),
        (lambda p: torch.optim.Adam(p, weight_decay=0.1), "coupled weight decay"),
    ],
)
def test_another_rules_state_is_refused(other, message):
    model = transformer()
    train(model, earlier := other(model.parameters()), 1)
    with pytest.raises(GaugeError, match=message):
        load(DDCAdam(model.parameters(), []), saved(earlier))


def test_moments_that_cannot_be_converted_are_refused():
    model = transformer()
    optimizer = DDCAdam(model.parameters(), gauges_of(model), scale_step="log_norm")
    train(model, optimizer, 2)
    optimizer.gauges = []
    with pytest.raises(GaugeError, match="cannot be converted"):
        train(model, optimizer, 1)


@pytest.mark.parametrize("base", [DDCAdam, DDCMuon])
def test_clearing_the_state_is_a_fresh_start(base):
    model = transformer()
    optimizer = base(param_groups(model), gauges_of(model))
    before = train(model, optimizer, 4)
    peer, gauges = copy.deepcopy((model, optimizer.gauges))
    optimizer.state.clear()
    assert train(model, optimizer, 4) < before - 1e-3
    train(peer, fresh := base(param_groups(peer), gauges), 4)
    assert same_weights(model, peer)
    torch.testing.assert_close(
        optimizer.state_dict()["state"], fresh.state_dict()["state"], equal_nan=True
    )


def test_a_loaded_state_keeps_its_own_size():
    def held(optimizer):
        values = [value for state in optimizer.state.values() for value in state.values()]
        storages = [value.untyped_storage() for value in values if torch.is_tensor(value)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    model = transformer(depth=8)
    gauges = gauges_of(model)
    train(model, optimizer := DDCAdam(model.parameters(), gauges), 1)
    load(resumed := DDCAdam(model.parameters(), gauges), saved(optimizer))
    assert held(resumed) < 1.3 * held(optimizer)
    train(model, resumed, 1)
    assert held(resumed) == held(optimizer)
