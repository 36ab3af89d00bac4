"""The fingerprints that checkpoints of format 1 hold in place of a content hash.

They tell less: for text, the lengths and about a thousand tokens of each part; for images, the
classes and the number of files. Each is taken from the files as that format's release read them.
"""

import codecs
import zlib
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from .image_files import ImageFiles
from .tokens import TokenFile

_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def of_text(file: TokenFile, val_fraction: float, max_train_tokens: int | None) -> list[int]:
    start, tokens = file.stored[: 2**16].tobytes(), file.tokens
    if tokens is not file.stored and not start.startswith(codecs.BOM_UTF8) and b"\r" not in start:
        tokens = file.stored
        rank_zero_warn(
            f"This run was trained on {file.path} with its carriage returns, which are now "
            "dropped. Its windows, and the start of its held-out text, have moved."
        )
    cut = int(len(tokens) * (1 - val_fraction))
    parts: list[np.ndarray] = [tokens[:cut][:max_train_tokens], tokens[cut:]]
    samples = (part[:: max(1, len(part) // 1000)] for part in parts)
    return [len(part) for part in parts] + [zlib.crc32(sample.tobytes()) for sample in samples]


def of_images(classes: list[str], train: ImageFiles, val: ImageFiles) -> list[Any]:
    counts = [
        sum(
            path.parent.parent == files.folder and path.suffix.lower() in _SUFFIXES
            for path in map(files.path, range(len(files)))
        )
        for files in (train, val)
    ]
    if added := len(train) + len(val) - sum(counts):
        rank_zero_warn(
            f"This run was trained and validated without {added:,} of the images that are now "
            "read: those in subfolders and in other formats."
        )
    return [classes, *counts]
