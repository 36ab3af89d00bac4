"""Whether some weights are a minimum: how far the loss falls when it is made to."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .likelihoods import negative_log_likelihood
from .posterior import Batch, Posterior, n_beta

BATCHES = 8  # to descend on; a larger data set gives as many others to measure the fall on
ROUNDS = 8  # from each start, at most; the fall is measured after each
ITERATIONS = 5  # of L-BFGS in a round
LEAST_GAIN = 0.1  # a round that adds a smaller share to the fall so far is the last
MARGIN = 3  # standard errors that are taken off a fall measured on a part of the data


def largest_descent(posterior: Posterior, elsewhere: Tensor) -> float:
    """A lower bound on how far `n beta` times the mean loss can fall below its value at `w*`.

    L-BFGS starts at `w*`, and at a position `elsewhere`, since a saddle has no gradient. It is 0
    for data without targets.
    """
    size = posterior.samples.size
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    batches = [posterior.batch(part) for part in order.split(posterior.batch_size)[: 2 * BATCHES]]
    if batches[0].targets is None:
        return 0.0
    is_whole = size <= 2 * BATCHES * posterior.batch_size
    fitted, scored = (batches, batches) if is_whole else (batches[:BATCHES], batches[BATCHES:])

    best = 0.0
    for start in (torch.zeros_like(elsewhere), elsewhere):
        earlier = -math.inf
        for position in _descend(posterior, fitted, start):
            with torch.no_grad():
                falls = -torch.cat([_rises(posterior, batch, position) for batch in scored])
            error = 0.0 if is_whole else float(falls.std()) / len(falls) ** 0.5
            fall = float(falls.mean())
            best = max(best, fall - MARGIN * error)  # NaN is never the larger
            if not fall - earlier > LEAST_GAIN * abs(fall):
                break
            earlier = fall
    return n_beta(size) * best / _noise_variance(posterior, scored)


def _descend(posterior: Posterior, batches: Sequence[Batch], start: Tensor) -> Iterator[Tensor]:
    position, count = start.clone().requires_grad_(), sum(len(b.reference) for b in batches)
    optimizer = torch.optim.LBFGS(
        [position], max_iter=ITERATIONS, history_size=5, line_search_fn="strong_wolfe"
    )

    def closure() -> float:
        position.grad, total = None, 0.0
        for batch in batches:
            (loss := _rises(posterior, batch, position).sum() / count).backward()
            total += float(loss.detach())
        return total

    for _ in range(ROUNDS):
        optimizer.step(closure)
        yield position.detach()


def _rises(posterior: Posterior, batch: Batch, position: Tensor) -> Tensor:
    """Each sample's loss, less its loss at `w*`."""
    assert batch.targets is not None
    outputs = (posterior.output(position, batch.inputs), batch.reference)
    here, there = (negative_log_likelihood(x, batch.targets, posterior.likelihood) for x in outputs)
    rises = here - there if batch.counted is None else (here - there).where(batch.counted, 0)
    return rises.reshape(len(rises), -1).sum(1)


def _noise_variance(posterior: Posterior, batches: Sequence[Batch]) -> float:
    """Targets that are noisier than a unit Gaussian let the loss fall by chance, in proportion."""
    if posterior.likelihood != "gaussian":
        return 1.0
    residuals = [batch.targets - batch.reference for batch in batches if batch.targets is not None]
    return max(1.0, float(torch.cat(residuals).square().mean()))
