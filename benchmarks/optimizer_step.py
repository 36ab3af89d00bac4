"""One optimizer step beside torch's own, averaged over a refresh interval."""

from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
from timing import device, medians, show
from torch import Tensor, nn

from gaugelab.lightning_modules.networks import Transformer, TransformerConfig
from gaugelab.optim import DDCAdam, DDCMuon, find_gauges, param_groups

RATE = 1e-9  # every optimizer steps the same weights with the same gradient, which must stay true


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def torch_muon(model: nn.Module) -> Callable[[], object]:
    hidden, *rest = param_groups(model)
    muon, adamw = torch.optim.Muon([hidden], lr=RATE), torch.optim.AdamW(rest, lr=RATE)
    return lambda: (muon.step(), adamw.step())


def compare(title: str, model: nn.Module, inputs: Tensor, muon: bool) -> None:
    model, inputs = model.to(device()), inputs.to(device())
    gauges = find_gauges(model, inputs[:1], logits=True)
    F.cross_entropy(model(inputs), torch.arange(len(inputs), device=device())).backward()
    adams = {
        "AdamW": torch.optim.AdamW(model.parameters(), lr=RATE),
        "AdamW, fused": torch.optim.AdamW(model.parameters(), lr=RATE, fused=True),
        "DDCAdam": DDCAdam(model.parameters(), gauges, lr=RATE),
    }
    show(title, medians({name: o.step for name, o in adams.items()}, rounds=3, calls=10), "AdamW")
    print(
        f"  DDCAdam's state is {state_bytes(adams['DDCAdam']) / state_bytes(adams['AdamW']):.3f}x"
    )
    if muon:
        ours = DDCMuon(param_groups(model), gauges, lr=RATE)
        steps = {"Muon": torch_muon(model), "DDCMuon": ours.step}
        show(title, medians(steps, rounds=1, calls=10), "Muon")


if __name__ == "__main__":
    torch.manual_seed(0)
    vit = timm.create_model("vit_small_patch16_224", num_classes=100)
    # torch's Muon computes in bfloat16, which takes minutes on a ViT where a CPU lacks it.
    compare("ViT-S", vit, torch.randn(2, 3, 224, 224), muon=device().type == "cuda")
    deep = Transformer(114, 3, 113, TransformerConfig(depth=24, norm="rms"))
    compare("Depth 24, width 128", deep, torch.randint(113, (64, 3)), muon=True)
