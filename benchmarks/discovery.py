"""The time of `find_gauges` against depth, and its peak memory beside a training step's."""

import resource
import subprocess
import sys
from functools import partial

import timm
import torch
from timing import medians
from torch import nn

from gaugelab.optim import find_gauges

IMAGE = torch.randn(1, 3, 224, 224)


def vit_small(depth: int = 12) -> nn.Module:
    return timm.create_model("vit_small_patch16_224", depth=depth)


def extra_megabytes(work: str) -> float:
    """How far `work` raises the peak memory of this process, which must be a fresh one."""
    model = vit_small()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if work == "find_gauges":
        find_gauges(model, IMAGE, logits=True)
    else:
        model(IMAGE).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    print("Peak memory above a ViT-S's weights, for one image")
    for work in ("find_gauges", "AdamW training step"):  # first: a child inherits our own peak
        size = float(subprocess.check_output([sys.executable, __file__, work]))
        print(f"  {work:<22}{size:6.0f} MB")
    weights = sum(parameter.nbytes for parameter in vit_small().parameters()) / 2**20
    print(f"  {'a copy of the weights':<22}{weights:6.0f} MB")
    searches = {
        f"depth {depth}": partial(find_gauges, vit_small(depth), IMAGE, logits=True)
        for depth in (6, 12, 24, 48)
    }
    print(f"find_gauges on a ViT of width 384 (cpu, {torch.get_num_threads()} threads)")
    for name, seconds in medians(searches, rounds=1).items():
        print(f"  {name:<22}{seconds:6.2f} s")


if __name__ == "__main__":
    print(extra_megabytes(sys.argv[1])) if sys.argv[1:] else main()
