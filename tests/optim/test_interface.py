"""Settings, refusals, roles, schedules, and what a step costs."""

import copy
import subprocess
import sys

import pytest
import timm
import torch
import torch.distributed as dist
from marks import quick_only
from torch import nn
from twins import Operations, gauges_of, loss_of, same_weights, train, transformer

from gaugelab.optim import (
    DDCAdam,
    DDCKronMuon,
    DDCMuon,
    DDCShampoo,
    GaugeError,
    WarmupDecay,
    find_gauges,
    param_groups,
)


def test_importing_the_optimizers_brings_neither_lightning_nor_timm():
    code = "import sys, gaugelab.optim; print(*{name.split('.')[0] for name in sys.modules})"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in imported
    assert not {"lightning", "pytorch_lightning", "timm"} & {*imported}


def test_stepping_without_gauges_is_an_error_until_they_are_attached():
    model = transformer()
    optimizer = DDCAdam(model.parameters())
    with pytest.raises(GaugeError, match="never given gauges"):
        train(model, optimizer, 1)
    optimizer.gauges = gauges_of(model)
    assert loss_of(model) > train(model, optimizer, 3)


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": -1.0},
        {"lr": float("nan")},
        {"betas": (0.9, 1.0)},
        {"weight_decay": -1},
        {"rotation": "spin"},
        {"scale_step": "log"},
        {"vertical": "free"},
        {"refresh_every": 0},
        {"max_grad_norm": 0},
        {"momentum": 1.0},
        {"adjust_lr_fn": "none"},
        {"damping": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(GaugeError, match=next(iter(setting))):
        DDCShampoo(param_groups(transformer()), [], **setting)


def test_gauges_of_another_model_are_refused():
    with pytest.raises(GaugeError, match="does not hold"):
        DDCAdam(transformer().parameters(), gauges_of(transformer()))


def test_muon_does_not_guess_roles():
    with pytest.raises(GaugeError, match=r"param_groups\(model\)"):
        DDCMuon(transformer().parameters(), [])


def test_sharded_parameters_are_refused():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (1,)))
        with pytest.raises(GaugeError, match="sharded"):
            DDCAdam(model.parameters(), [])
    finally:
        dist.destroy_process_group()


def test_a_parameter_frozen_later_is_never_moved():
    model = transformer()
    optimizer = DDCAdam(model.parameters(), gauges_of(model))
    train(model, optimizer, 2)
    frozen = model.blocks[0].mlp.up.weight.requires_grad_(False)
    before = frozen.clone()
    train(model, optimizer, 2)
    assert torch.equal(frozen, before)


def test_a_deep_copy_of_model_and_optimizer_trains_alike():
    model = transformer()
    optimizer = DDCMuon(param_groups(model), gauges_of(model))
    train(model, optimizer, 2)
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, 2)
    train(twin, twin_optimizer, 2)
    assert same_weights(model, twin)


def roles(model):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {group["role"]: {names[p] for p in group["params"]} for group in param_groups(model)}


def test_roles():
    assert roles(transformer())["embedding"] == {
        "embedding.weight",
        "position.weight",
        "head.weight",
    }
    vit = roles(timm.create_model("test_vit"))
    assert vit["embedding"] == {"cls_token", "pos_embed", "patch_embed.proj.weight", "head.weight"}
    assert {"blocks.0.attn.qkv.weight", "blocks.0.mlp.fc2.weight"} < vit["hidden"]
    resnet = roles(timm.create_model("test_resnet"))
    assert {"layer1.0.conv1.weight"} < resnet["hidden"]
    assert {"bn1.weight", "fc.bias"} < resnet["vector"]
    assert "fc.weight" in resnet["embedding"]


def test_state_on_a_vit_small_is_within_a_tenth_of_adamws():
    model = timm.create_model("vit_small_patch16_224", img_size=32)
    images = torch.randn(1, 3, 32, 32)
    optimizer = DDCAdam(model.parameters(), find_gauges(model, images, logits=True))
    train(model, optimizer, 1, lambda model: -model(images).log_softmax(-1)[0, 0])
    tensors = [
        x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    ]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    adamw = 2 * sum(parameter.nbytes for parameter in model.parameters())
    assert adamw <= sum(storages.values()) <= 1.1 * adamw


def operations_of_a_step(base, number, **shape):
    model = transformer(torch.float32, **shape)
    optimizer = base(param_groups(model), gauges_of(model), max_grad_norm=1.0)
    train(model, optimizer, number - 1)
    with Operations() as seen:
        optimizer.step()
    return seen.names


@pytest.mark.parametrize("base", [DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon])
@pytest.mark.parametrize("positions", quick_only(["learned"], ["learned", "rope"]))
def test_only_a_refresh_reads_from_the_device(base, positions):
    waits = {"_local_scalar_dense", "nonzero", "_linalg_eigh", "equal", "is_nonzero", "lift_fresh"}
    first_ordinary = base.rule.early_refreshes + 1
    assert not waits & {*operations_of_a_step(base, first_ordinary, positions=positions)}
    assert waits & {*operations_of_a_step(base, 11, positions=positions)}


def test_like_layers_share_their_matrix_products():
    shallow, deep = (operations_of_a_step(DDCAdam, 2, depth=depth).count("bmm") for depth in (2, 8))
    assert 0 < shallow == deep


@pytest.mark.parametrize(
    ("shape", "decay"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8535534, 0.5, 0.1464466])],
)
def test_warmup_decay(shape, decay):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedule, rates = WarmupDecay(optimizer, 2, 0.5, shape, total_steps=8), []
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0.5, 1, 1, 1, *decay], abs=1e-6)
