"""The samples that neither of two runs was trained on."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...callbacks.measures.comparison import FEWEST_SAMPLES
from ...callbacks.protocols import Indexed
from ..errors import RunError
from ..runs.load import Run

BATCH_SIZE = 256  # or the data's own `eval_batch_size`, if that is smaller


def common_batches(first: Run, second: Run, limit: int) -> list[Any]:
    """Up to `limit` samples that both runs validate on, spread evenly, in batches.

    Two runs may split one table differently. Much of what one holds out, the other has learnt.
    """
    for run in (first, second):
        if not isinstance(run.data, Indexed):
            raise RunError(
                f"The data of {run.folder} cannot be read by number. To be compared, it must "
                "follow gaugelab.callbacks.protocols.Indexed."
            )
    data, indices = first.data, torch.arange(first.data.size("val"))
    if not _same_data(first, second):
        theirs = set(_digests(second.data))
        indices = indices[[digest in theirs for digest in _digests(data)]]
    if len(indices) < FEWEST_SAMPLES:
        raise RunError(
            f"{first.folder} and {second.folder} have {len(indices)} held-out samples in common, "
            "too few to compare them on. Were they trained on one task?"
        )
    count = min(limit, len(indices))
    indices = indices[torch.arange(count) * len(indices) // count]
    size = max(2 * FEWEST_SAMPLES, min(BATCH_SIZE, getattr(data, "eval_batch_size", BATCH_SIZE)))
    return [data.batch("val", part) for part in indices.tensor_split(-(-count // size))]


def _same_data(first: Run, second: Run) -> bool:
    hashes = {run.summary.get("data_hash") for run in (first, second)}
    settings = first.config["data"] == second.config["data"]
    return first.folder == second.folder or (settings and len(hashes) == 1 and None not in hashes)


def _digests(data: Indexed) -> Iterator[bytes]:
    """Of each validation sample's inputs and target."""
    for indices in torch.arange(data.size("val")).split(BATCH_SIZE):
        leaves = [x for x in tree_leaves(data.batch("val", indices)[:2]) if isinstance(x, Tensor)]
        for sample in zip(*(leaf.numpy() for leaf in leaves), strict=True):
            yield hashlib.sha256(b"".join(part.tobytes() for part in sample)).digest()
