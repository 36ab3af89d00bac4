"""A file of tokens: what it holds, as an array and as a digest."""

import codecs
import hashlib
import io
import json
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .digests import remembered
from .errors import DataError

_CHUNK = 2**20  # bytes held at a time


class _Scan(NamedTuple):
    digest: str
    verbatim: bool  # the tokens are the file's own bytes


def id_dtype(vocab_size: int) -> np.dtype:
    """How a file stores token ids: little-endian, in 16 bits if that is enough and else in 32."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class TokenFile:
    """The tokens of a file. Text, as any `.txt` of bytes is, loses its byte-order mark and CRs."""

    def __init__(self, path: str, dtype: np.dtype, is_text: bool = False) -> None:
        self.path, self.dtype = Path(path).expanduser(), dtype
        self.is_text = is_text or (path.lower().endswith(".txt") and dtype.itemsize == 1)
        try:
            if self.path.is_file() and not self.path.stat().st_size:
                raise ValueError("the file is empty")
            self.stored = np.memmap(self.path, dtype, mode="r")
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {path} as {dtype.name}: {error}.") from error
        if self.is_text and self.stored[:2].tobytes() in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise DataError(f"{path} is UTF-16 text. Save it as UTF-8.")

    @property
    def digest(self) -> str:
        """The SHA-256 of `tokens`."""
        return self._scan.digest

    @cached_property
    def tokens(self) -> np.ndarray:
        """A memory map: of the file itself, or else of a temporary copy with plain line ends."""
        if not self.is_text or self._scan.verbatim:
            return self.stored
        try:
            with tempfile.TemporaryFile() as copy:
                self._read(copy.write)
                copy.flush()
                return np.memmap(copy, self.dtype, mode="r") if copy.tell() else self.stored[:0]
        except OSError as error:
            raise DataError(
                f"Cannot write a temporary copy of {self.path} with plain line ends: {error}."
            ) from error

    @cached_property
    def _scan(self) -> _Scan:
        def scan() -> str:
            digest = hashlib.sha256()
            verbatim = self._read(digest.update)
            return json.dumps([digest.hexdigest(), verbatim])

        method = "text 1" if self.is_text else "bytes 1"
        try:
            return _Scan(*json.loads(remembered(method, lambda: [self.path.resolve()], scan)))
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error}.") from error

    def _read(self, consume: Callable[[bytes], object]) -> bool:
        """Pass the tokens to `consume` in chunks, and say whether they are the file's own bytes."""
        with self.path.open("rb") as file:
            if not self.is_text:
                while chunk := file.read(_CHUNK):
                    consume(chunk)
                return True
            marked = file.read(3) == codecs.BOM_UTF8
            file.seek(3 if marked else 0)
            # Latin-1 maps each byte to itself, which leaves only Python's universal newlines.
            with io.TextIOWrapper(file, "latin-1") as text:
                while lines := text.read(_CHUNK):
                    consume(lines.encode("latin-1"))
                return not marked and text.newlines in (None, "\n")
