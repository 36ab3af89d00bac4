"""Decoded, resized copies of a split's images, in one file."""

import hashlib
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from rich.progress import track

from . import decoding
from .errors import DataError
from .image_files import ImageFiles

_BUILD_CHUNK = 256  # images held at a time while a cache is built


class ImageCache:
    """Copies whose shorter sides are at most `side`. The constructor builds them if need be.

    The name is a hash of the files' bytes and the decoder's version, so no stale copy is found.
    """

    def __init__(self, files: ImageFiles, folder: Path, side: int) -> None:
        self._files, self._side = files, side
        name = hashlib.sha256(f"{decoding.VERSION} {side} {files.digest}".encode()).hexdigest()
        stem = folder / f"{files.folder.name}-{name[:16]}"
        self._pixels_path, self._table_path = Path(f"{stem}.rgb"), Path(f"{stem}.table")
        try:
            if (table := self._read_table()) is None:
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{stem}.lock"):
                    # Another rank may have built it while this one waited.
                    if (table := self._read_table()) is None:
                        table = self._build()
        except OSError as error:
            raise DataError(f"Cannot write the cache in {folder}: {error}.") from error
        self._table = table  # [images, (offset, height, width, CRC-32)]

    def pixels(self, index: int) -> np.ndarray:
        """One image as uint8 [height, width, 3]."""
        offset, height, width, checksum = self._table[index]
        with suppress(OSError):
            pixels = np.fromfile(self._pixels_path, np.uint8, height * width * 3, offset=offset)
            if zlib.crc32(pixels.data) == checksum:
                return pixels.reshape(height, width, 3)
            self._table_path.unlink()  # the next start builds the damaged cache again
        return self._decode(index)

    def _read_table(self) -> np.ndarray | None:
        """None unless the table describes the whole file of pixels."""
        try:
            table = np.fromfile(self._table_path, "<i8").reshape(len(self._files), 4)
            size = self._pixels_path.stat().st_size
        except (OSError, ValueError):
            return None
        ends = (3 * table[:, 1] * table[:, 2]).cumsum()
        return table if np.array_equal([0, *ends], [*table[:, 0], size]) else None

    def _build(self) -> np.ndarray:
        """The table is written last: without it, the pixels count for nothing."""
        self._table_path.unlink(missing_ok=True)
        count = len(self._files)
        table, starts = np.empty((count, 4), "<i8"), range(0, count, _BUILD_CHUNK)
        with self._pixels_path.open("wb") as file, ThreadPoolExecutor() as pool:
            for start in track(starts, f"caching {self._files.folder.name}", transient=True):
                indices = range(start, min(count, start + _BUILD_CHUNK))
                for index, image in zip(indices, pool.map(self._decode, indices), strict=True):
                    table[index] = file.tell(), *image.shape[:2], zlib.crc32(image.data)
                    file.write(image.data)
            file.flush()
            os.fsync(file.fileno())
        self._table_path.write_bytes(table.tobytes())
        return table

    def _decode(self, index: int) -> np.ndarray:
        return decoding.decode(self._files.path(index), self._side)
