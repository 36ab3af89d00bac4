"""Ranks that divide an optimizer's work take the steps of one, and send each part once."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode
from traffic import Traffic, on_ranks
from twins import TARGETS, TOKENS, gauges_of, train, transformer

from gaugelab.optim import DDCAdam, DDCKronMuon, DDCMuon, DDCShampoo, GaugeError, param_groups

OPTIMIZERS = (DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon)
SAMPLES = 60  # which 2, 3 and 4 ranks divide evenly


def build(kind, shared):
    torch.manual_seed(0)
    model = transformer(depth=3)
    optimizer = kind(param_groups(model), gauges_of(model), lr=1e-2, max_grad_norm=0.5)
    optimizer.share_work = shared
    return model, optimizer


def trained(shared):
    """By optimizer, the weights after two refreshes, as lists."""
    mine = slice(dist.get_rank(), SAMPLES, dist.get_world_size()) if shared else slice(SAMPLES)
    found = {}
    for kind in OPTIMIZERS:
        model, optimizer = build(kind, shared)
        wrapped = DistributedDataParallel(model) if shared else model
        train(wrapped, optimizer, 13, lambda m: F.cross_entropy(m(TOKENS[mine]), TARGETS[mine]))
        found[kind.__name__] = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_equal_one_under_every_optimizer(ranks):
    first, *others = on_ranks(ranks, trained, True)
    assert all(other == first for other in others)
    torch.testing.assert_close(first, trained(False), rtol=0, atol=1e-9)


def costs(shared):
    """Of DDCMuon's second step: the collectives, the matrices' bytes, and the operations."""
    model, optimizer = build(DDCMuon, shared)
    train(model, optimizer, 1)
    with Traffic() as traffic, FlopCounterMode(display=False) as counter:
        optimizer.step()
    matrices = sum(p.nbytes for p in optimizer.param_groups[0]["params"])
    return traffic.calls[None], matrices, counter.get_total_flops()


def costs_and_a_disagreement():
    model, optimizer = build(DDCAdam, True)
    optimizer.gauges = optimizer.gauges[dist.get_rank() :]
    with pytest.raises(GaugeError, match="ranks have different gauges"):
        train(model, optimizer, 1)
    return costs(True)


@pytest.mark.slow
def test_each_matrix_is_computed_once_and_sent_once_and_ranks_must_agree():
    alone = costs(False)[2]
    for calls, matrices, operations in on_ranks(2, costs_and_a_disagreement):
        assert {name for name, _ in calls} == {"broadcast_"}
        assert sum(size for _, size in calls) == matrices
        assert operations < 0.65 * alone
