"""Models that others wrote: the gauges found are the ones they have, and twins agree."""

from collections import Counter
from functools import partial

import pytest
import torch
import transformers as hf
from architectures import ARCHITECTURES, KINDS, llama_like
from marks import quick_only
from torch import nn
from twins import twin_gap

from gaugelab.optim import DDCAdam, DDCKronMuon, DDCMuon, DDCShampoo, find_gauges
from gaugelab.optim.isolation import Precision, call

QUICK = ("timm ViT: fused QKV, GELU", "Llama: grouped queries", "torch mixed chain")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_gauges_found_are_the_architectures(name):
    build, counts = ARCHITECTURES[name]
    found = Counter(gauge.kind for gauge in find_gauges(*build(), logits=True))
    assert tuple(found[kind] for kind in KINDS) == counts


@pytest.mark.parametrize("base", quick_only([DDCAdam], [DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon]))
@pytest.mark.parametrize("name", quick_only(QUICK, ARCHITECTURES))
def test_twins_agree(name, base):
    model, inputs = ARCHITECTURES[name][0]()
    model.double().eval()

    def outputs(model):
        with Precision(torch.float64):  # Hugging Face's norms compute in float32 otherwise
            output = call(model, {p: p for p in model.parameters()}, inputs)
        return getattr(output, "logits", output).log_softmax(-1).flatten(0, -2)

    targets = torch.randint(10, (len(outputs(model)),))
    gap = twin_gap(
        model,
        partial(base, lr=3e-4, weight_decay=0.1),
        gauges=find_gauges(model, inputs, logits=True),
        loss=lambda model: nn.functional.nll_loss(outputs(model), targets),
        outputs=lambda model: outputs(model).detach(),
    )
    assert gap < 1e-9


def test_a_model_without_float64_kernels_is_confirmed_in_float32():
    found = find_gauges(*llama_like(hf.MixtralConfig, num_local_experts=2), logits=True)
    assert [len(found.only(kind)) for kind in ("rotation", "rope_rotation")] == [2, 2]
