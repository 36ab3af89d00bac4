"""What a rank sends and computes in a step of each optimizer, beside plain DDP."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from gaugelab.lightning_modules.networks import Transformer, TransformerConfig
from gaugelab.optim import DDCAdam, DDCKronMuon, DDCMuon, DDCShampoo, find_gauges, param_groups

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from traffic import Traffic, on_ranks

STEPS = 10  # with one refresh among them


def count() -> dict[str, tuple[float, float, float]]:
    """By optimizer, a step's mean: DDP's bytes, the optimizer's bytes, and its products' flops."""
    found = {}
    for kind in (DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon):
        torch.manual_seed(0)
        model = Transformer(114, 3, 113, TransformerConfig(depth=12, norm="rms"))
        tokens, answers = torch.randint(113, (32, 3)), torch.randint(113, (32,))
        optimizer = kind(param_groups(model), find_gauges(model, tokens[:2], logits=True))
        optimizer.share_work = dist.get_world_size() > 1
        replica = DistributedDataParallel(model)
        for _ in range(2):  # the first round has the set-up and the early refreshes
            flops = 0
            with Traffic() as traffic:
                for _ in range(STEPS):
                    traffic.phase = "passes"
                    optimizer.zero_grad()
                    F.cross_entropy(replica(tokens), answers).backward()
                    traffic.phase = "optimizer"
                    with FlopCounterMode(display=False) as counter:
                        optimizer.step()
                    flops += counter.get_total_flops()
        totals = traffic.bytes_sent("passes"), traffic.bytes_sent("optimizer"), flops
        found[kind.__name__] = tuple(total / STEPS for total in totals)
    return found


if __name__ == "__main__":
    print("\nA rank's step at depth 12 and width 128: MB for DDP, MB for the optimizer, its GFLOP")
    for ranks in (1, 2, 3, 4):
        results = on_ranks(ranks, count)
        for name in results[0]:
            ddp, own, flops = map(max, zip(*(result[name] for result in results), strict=True))
            print(f"  {ranks} x {name:<12}{ddp / 1e6:8.2f}{own / 1e6:8.2f}{flops / 1e9:8.2f}")
