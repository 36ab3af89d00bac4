"""One step of each optimizer beside its peers, averaged over a refresh interval."""

import io
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from unittest import mock

import timm
import timm.optim.muon
import torch
import torch.nn.functional as F
from timing import DEVICE, race
from torch import Tensor, nn

from gaugelab.lightning_modules.networks import Transformer, TransformerConfig
from gaugelab.optim import (
    DDCAdam,
    DDCKronMuon,
    DDCMuon,
    DDCShampoo,
    Gauges,
    find_gauges,
    param_groups,
)
from gaugelab.optim.muon import has_bfloat16

RATE = 1e-9  # every optimizer steps the same weights with the same gradient, which must stay true
REFRESH = 10
Step = Callable[[], object]
Maker = Callable[[nn.Module, float], Step]  # from a model and a rate


def whole(kind: Callable[..., torch.optim.Optimizer], **settings: object) -> Maker:
    return lambda model, lr: kind(model.parameters(), lr=lr, weight_decay=0.1, **settings).step


def ours(kind: type, gauges: Gauges | list, **settings: object) -> Maker:
    def make(model: nn.Module, lr: float) -> Step:
        return kind(param_groups(model), gauges, lr=lr, weight_decay=0.1, **settings).step

    return make


def beside_adamw(kind: Callable[..., torch.optim.Optimizer], **settings: object) -> Maker:
    """`kind` on the hidden matrices, and fused AdamW on the rest."""

    def make(model: nn.Module, lr: float) -> Step:
        hidden, *rest = param_groups(model)
        rest.append({"params": [p for p in hidden["params"] if p.ndim > 2]})
        matrices = kind([p for p in hidden["params"] if p.ndim == 2], lr=lr, **settings)
        adamw = torch.optim.AdamW(rest, lr=lr, fused=True)
        return lambda: (matrices.step(), adamw.step())

    return make


def in_float32(make: Maker) -> Maker:
    """timm's Muon has no option for its precision, but its Newton-Schulz function has."""
    name = "zeropower_via_newtonschulz"
    wider = partial(getattr(timm.optim.muon, name), dtype=torch.float32)
    return lambda model, lr: mock.patch.object(timm.optim.muon, name, wider)(make(model, lr))


def peers() -> dict[type, dict[str, Maker]]:
    in_bfloat16 = {
        "torch Muon, bfloat16": beside_adamw(torch.optim.Muon),
        "timm Muon, bfloat16": beside_adamw(timm.optim.Muon, nesterov=True),
    }
    found = {
        DDCAdam: {
            "torch AdamW": whole(torch.optim.AdamW),
            "torch AdamW, fused": whole(torch.optim.AdamW, fused=True),
        },
        DDCMuon: {
            **(in_bfloat16 if has_bfloat16(DEVICE) else {}),  # emulated, it takes 25 times as long
            "timm Muon, float32": in_float32(beside_adamw(timm.optim.Muon, nesterov=True)),
        },
        DDCShampoo: {},
    }
    if find_spec("heavyball"):  # `make gpu-check OFFLINE=1` may lack these two
        from heavyball import AdamW

        found[DDCAdam]["HeavyBall AdamW, compiled"] = whole(AdamW, consume_grad=False)
    if find_spec("pytorch_optimizer"):
        from pytorch_optimizer import ScalableShampoo

        pace = {"start_preconditioning_step": 1, "preconditioning_compute_steps": REFRESH}
        plain = {"block_size": 2048, "shape_interpretation": False, "graft_type": 0}
        for name, svd in (("SVD", True), ("Newton", False)):
            maker = beside_adamw(ScalableShampoo, **pace, **plain, use_svd=svd)
            found[DDCShampoo][f"pytorch-optimizer Shampoo, {name}"] = maker
    return found


def check_same_direction(kind: type, makers: dict[str, Maker]) -> None:
    """Without gauges ours is its base, so each peer must move a hidden matrix the same way."""
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3))).to(DEVICE)
    grads, moves = [torch.randn_like(p) for p in model.parameters()], {}
    for name, make in ({"ours": ours(kind, [])} | makers).items():
        step = make(twin := deepcopy(model), 1e-2)
        for _ in range(2 * REFRESH):
            for parameter, grad in zip(twin.parameters(), grads, strict=True):
                parameter.grad = grad.clone()
            before = twin[1].weight.detach().clone()
            step()
        moves[name] = (twin[1].weight.detach() - before).flatten()
    cosines = {name: float(F.cosine_similarity(x, moves["ours"], 0)) for name, x in moves.items()}
    assert min(cosines.values()) > 0.95, cosines


def state_bytes(step: Step) -> int:
    values = [value for state in step.__self__.state.values() for value in state.values()]
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def compare_resuming(title: str, model: nn.Module, gauges: Gauges) -> None:
    """Read a saved state and take a step. The memory comes on top of the weights and gradients."""

    def resume(make: Maker, file: io.BytesIO) -> None:
        file.seek(0)
        step = make(model, RATE)
        step.__self__.load_state_dict(torch.load(file, weights_only=True))
        step()

    contenders = {}
    for name, make in {
        "torch AdamW": whole(torch.optim.AdamW),
        "DDCAdam": ours(DDCAdam, gauges),
    }.items():
        (step := make(model, RATE))()
        torch.save(step.__self__.state_dict(), file := io.BytesIO())
        contenders[name] = partial(resume, make, file)
    held = sum(2 * parameter.nbytes for parameter in model.parameters()) / 2**20
    race(f"{title}, resuming beside {held:.0f} MB of weights and gradients", contenders, 0)


def compare(
    title: str, model: nn.Module, inputs: Tensor, kinds: dict[type, dict[str, Maker]]
) -> None:
    model, inputs = model.to(DEVICE), inputs.to(DEVICE)
    gauges = find_gauges(model, inputs[:1], logits=True)

    def backward() -> None:
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            loss = F.cross_entropy(model(inputs), torch.arange(len(inputs), device=DEVICE) % 100)
        loss.backward()

    passes = race(f"{title}, a batch of {len(inputs)}", {"forward and backward": backward}, 2)
    compare_resuming(title, model, gauges)
    for kind, makers in kinds.items():
        check_same_direction(kind, makers)
        everyone = makers | {kind.__name__: ours(kind, gauges)}
        if kind is DDCMuon:
            everyone["DDCMuon, float32"] = ours(kind, gauges, ns_precision="float32")
            everyone["DDCKronMuon"] = ours(DDCKronMuon, gauges)  # it has no peer but Muon
        steps = {name: make(model, RATE) for name, make in everyone.items()}
        rounds = 5 if kind is DDCAdam else 1
        seconds = race(f"{title}, a step", steps, rounds, REFRESH)[kind.__name__]
        share = seconds / (seconds + passes["forward and backward"])
        state = state_bytes(steps[kind.__name__]) / sum(2 * p.nbytes for p in model.parameters())
        print(f"  {kind.__name__}: {share:.1%} of a training step, {state:.3f}x AdamW's state")


if __name__ == "__main__":
    torch.manual_seed(0)
    deep = Transformer(114, 3, 113, TransformerConfig(depth=24, norm="rms"))
    compare("Depth 24, width 128", deep, torch.randint(113, (512, 3)), peers())
    vit, kinds = timm.create_model("vit_small_patch16_224", num_classes=100), peers()
    if DEVICE.type == "cpu":  # a ViT's Shampoo takes minutes there
        del kinds[DDCShampoo]
    compare("ViT-S", vit, torch.randn(32 if DEVICE.type == "cpu" else 128, 3, 224, 224), kinds)
