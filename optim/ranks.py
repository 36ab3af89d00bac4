"""Check that every rank is about to hold the same gauges."""

import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import GaugeError
from .gauges import Gauge


def check_ranks_agree(gauges: Sequence[Gauge], parameters: Sequence[Tensor]) -> None:
    """Raise on every rank unless all have the same gauges. Each rank finds its own."""
    number = {parameter: index for index, parameter in enumerate(parameters)}
    described = [
        (gauge.kind, gauge.action.describe(), [(number[b.parameter], b.span) for b in gauge.blocks])
        for gauge in gauges
    ]
    digest = int.from_bytes(hashlib.sha256(repr(described).encode()).digest()[:7])
    extremes = torch.tensor([digest, -digest], device=parameters[0].device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if int(extremes.sum()):
        raise GaugeError(
            f"The ranks have different gauges; rank {dist.get_rank()} has {len(gauges)}. "
            "Find them from the same example input on every rank."
        )
