"""Deep linear networks whose learning coefficient is known. The benchmark uses them too."""

import math
import random
from itertools import combinations, pairwise

import torch
from torch import nn


def exact_coefficient(widths, rank):
    """Aoyagi's theorem (Neural Networks 172, 2024), for a teacher of this rank."""
    spare = sorted(width - rank for width in widths)
    used = spare[:2]
    for size in spare[2:]:
        if size * (len(used) - 1) < sum(used):
            used.append(size)
    links, total = len(used) - 1, sum(used)
    excess = total - links * (math.ceil(total / links) - 1)
    return (
        rank * (widths[0] + widths[-1] - rank) / 2
        + excess * (links - excess) / (4 * links)
        - (links - 1) * total**2 / (4 * links)
        + sum(a * b for a, b in combinations(used, 2)) / 2
    )


def network(widths, rank, seed=0, samples=20_000):
    """A network at a random teacher of this rank, unbalanced, with inputs and noisy targets.

    Every layer has the teacher's rank, so its local coefficient is the global one.
    """
    rng = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=rng, dtype=torch.float64)

    teacher = normal(widths[-1], rank) @ normal(rank, widths[0]) / (widths[0] * widths[-1]) ** 0.5
    u, values, vh = torch.linalg.svd(teacher)
    bases = [vh.T, *(torch.linalg.qr(normal(w, w)).Q for w in widths[1:-1]), u]
    roots = values[:rank] ** (1 / (len(widths) - 1))
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in pairwise(widths)))
    for layer, (before, after) in zip(model, pairwise(bases), strict=True):
        layer.weight.data = (after[:, :rank] * roots @ before[:, :rank].T).float()
    inputs = normal(samples, widths[0])
    return model, inputs.float(), (inputs @ teacher.T + normal(samples, widths[-1])).float()


def unbalance_(model, seed=0, spread=0.5):
    """Put a random invertible matrix and its inverse between each two layers."""
    rng = torch.Generator().manual_seed(seed)
    for before, after in pairwise(model):
        size = before.out_features
        noise = torch.randn(size, size, generator=rng, dtype=torch.float64)
        matrix = torch.linalg.matrix_exp(spread * noise / size**0.5)
        before.weight.data = (matrix @ before.weight.data.double()).float()
        after.weight.data = (after.weight.data.double() @ matrix.inverse()).float()
    return model


def random_shape(seed, max_parameters=10_000):
    """Widths for a depth of 2 to 5, and a rank from 0 to the narrowest."""
    rng = random.Random(seed)
    while True:
        widest = rng.choice([8, 16, 32, 64])
        widths = [rng.randint(3, widest) for _ in range(rng.randint(2, 5) + 1)]
        if sum(a * b for a, b in pairwise(widths)) <= max_parameters:
            return widths, rng.randint(0, min(widths))
