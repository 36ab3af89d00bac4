"""`find_gauges` beside a training step, and against depth."""

from functools import partial

import timm
import torch
from timing import DEVICE, race
from torch import nn

from gaugelab.optim import find_gauges

IMAGE = torch.randn(1, 3, 224, 224, device=DEVICE)


def training_step(model: nn.Module) -> None:
    model(IMAGE).sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    model.zero_grad()


if __name__ == "__main__":
    models = {d: timm.create_model("vit_small_patch16_224", depth=d).to(DEVICE) for d in (12, 48)}
    contenders = {"an AdamW training step, depth 12": partial(training_step, models[12])}
    for depth, model in models.items():
        contenders[f"find_gauges, depth {depth}"] = partial(find_gauges, model, IMAGE, logits=True)
    race("A ViT of width 384 on one image", contenders, rounds=1)
