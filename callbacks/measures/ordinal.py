"""Whether embeddings lie on a number line, and whether far pairs are easier."""

import torch
from torch import Tensor


def principal_components(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's coordinates along the principal axes, and each axis's share of the variance."""
    rows = rows.detach().double().cpu()
    u, s, _ = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    return u * s, s.square() / s.square().sum()


def correlation(a: Tensor, b: Tensor) -> float:
    """Pearson's; 0 if either side is constant."""
    return float(torch.corrcoef(torch.stack([a.double(), b.double()]))[0, 1].nan_to_num(0))


def by_distance(values: Tensor, distances: Tensor) -> Tensor:
    """The mean of `values` at each rank distance from 1 up."""
    return (distances.bincount(values.double()) / distances.bincount())[1:]
