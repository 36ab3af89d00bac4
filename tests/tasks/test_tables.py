from itertools import islice, permutations
from types import SimpleNamespace

import pytest
import torch
from sympy.combinatorics import Permutation

from gaugelab.datamodules import DataError, ModularTable
from gaugelab.datamodules.operations import OPERATIONS

P = 13
S5 = [Permutation(list(images)) for images in permutations(range(5))]
DIHEDRAL = [Permutation([(k + s * i) % P for i in range(P)]) for s in (1, -1) for k in range(P)]
# sympy's `p * q` applies p first.
EXPECTED = {
    "add": (P * P, lambda x, y: (x + y) % P),
    "sub": (P * P, lambda x, y: (x - y) % P),
    "mul": (12 * 12, lambda x, y: x * y % P),
    "mul_from_zero": (P * 12, lambda x, y: x * y % P if y else None),
    "div": (12 * 12, lambda x, y: x * pow(y, P - 2, P) % P),
    "pow": (12 * 12, lambda x, y: pow(x, y, P)),
    "div_or_sub": (P * P, lambda x, y: (x * pow(y, P - 2, P) if y % 2 else x - y) % P),
    "x2+y2": (P * P, lambda x, y: (x * x + y * y) % P),
    "x2+xy+y2": (P * P, lambda x, y: (x * x + x * y + y * y) % P),
    "x2+xy+y2+x": (P * P, lambda x, y: (x * x + x * y + y * y + x) % P),
    "x3+xy": (P * P, lambda x, y: (x * x * x + x * y) % P),
    "x3+xy2+y": (P * P, lambda x, y: (x * x * x + x * y * y + y) % P),
    "dihedral": (26 * 26, lambda x, y: DIHEDRAL.index(DIHEDRAL[y] * DIHEDRAL[x])),
    "s5": (120 * 120, lambda x, y: (S5[y] * S5[x]).rank()),
    "s5_conjugate": (120 * 120, lambda x, y: (~S5[x] * S5[y] * S5[x]).rank()),
    "s5_xyx": (120 * 120, lambda x, y: (S5[x] * S5[y] * S5[x]).rank()),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_pair_stands_once_with_the_right_answer(name):
    data, (count, answer) = ModularTable(P, name), EXPECTED[name]
    tokens, answers = (
        torch.cat(parts) for parts in zip(data.split("train"), data.split("val"), strict=True)
    )
    assert len(tokens) == len(tokens.unique(dim=0)) == count
    assert data.size("train") == int(0.3 * count)
    assert answers[:500].tolist() == [answer(a, b) for a, b, _ in tokens[:500].tolist()]
    assert (tokens[:, 2] == data.vocab_size - 1).all()


def test_the_split_has_a_seed_of_its_own():
    first = ModularTable(P).split("train")[0]
    torch.manual_seed(5)
    assert torch.equal(ModularTable(P).split("train")[0], first)
    assert not torch.equal(ModularTable(P, split_seed=1).split("train")[0], first)


def stream(steps, step=0, rank=0, ranks=1):
    torch.manual_seed(0)
    data = ModularTable(P, batch_size=10)  # 43 pairs
    strategy = SimpleNamespace(root_device=torch.device("cpu"), broadcast=lambda value: value)
    where = {"global_step": step, "global_rank": rank, "world_size": ranks}
    data.trainer = SimpleNamespace(
        strategy=strategy, accumulate_grad_batches=1, max_epochs=-1, **where
    )
    return [tokens for tokens, _ in islice(data.train_dataloader(), steps)]


def test_the_stream_is_a_run_of_shuffles_fixed_by_the_step_and_shared_by_ranks():
    batches = stream(13)
    epochs = torch.cat(batches)[:129].view(3, 43, 3)
    assert all(len(epoch.unique(dim=0)) == 43 for epoch in epochs)
    assert not torch.equal(epochs[0], epochs[1])
    torch.testing.assert_close(stream(9, step=4), batches[4:])
    shares = zip(*(stream(13, rank=rank, ranks=3) for rank in range(3)), strict=True)
    torch.testing.assert_close([torch.cat(parts) for parts in shares], batches)
    with pytest.raises(DataError, match="11 devices cannot share"):
        stream(1, ranks=11)
