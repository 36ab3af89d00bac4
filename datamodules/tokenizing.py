"""A Hugging Face tokenizer, and a text's token ids in a cache."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock

from .errors import DataError
from .tokens import TokenFile, id_dtype

CHUNK = 2**14  # characters that one thread tokenises at a time; more are slower
MARGIN = 2**10  # characters on each side of a chunk that its tokens may depend on
_CHUNKS_AT_ONCE = 64
_VERSION = 2  # names the caches: raise it whenever a text's ids would change


class Tokenizer:
    """Text to ids and back. No token is added at the start or the end.

    Args:
        name: A model on the Hugging Face hub, or a folder that `save_pretrained` wrote.
    """

    def __init__(self, name: str) -> None:
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise DataError(
                "A tokenizer needs transformers: install gaugelab with its `hf` extra."
            ) from None
        try:
            source = os.path.expanduser(name)  # noqa: PTH111  (a Path would rewrite a hub's name)
            loaded: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # the hub's client and each tokenizer have their own classes
            cause = str(error).strip().partition("\n")[0][:200]
            raise DataError(f"Cannot load the tokenizer of {name!r}: {cause}") from error
        if not hasattr(loaded, "backend_tokenizer"):
            raise DataError(f"The tokenizer of {name!r} is not one of the `tokenizers` library.")
        if len(loaded) <= len(loaded.all_special_ids):  # transformers made an empty one
            raise DataError(f"{name!r} has no tokenizer. Name one with --data.tokenizer.")
        self._loaded, self._backend = loaded, loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size = max(loaded.get_vocab().values()) + 1

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        self._loaded.save_pretrained(folder)

    def cached_ids(self, path: str, folder: Path) -> TokenFile:
        """The ids of a UTF-8 file. The cache is named after the text and the tokenizer."""
        text, dtype = TokenFile(path, np.dtype("u1"), is_text=True), id_dtype(self.vocab_size)
        name = hashlib.sha256(f"{_VERSION} {text.digest} {self._definition}".encode()).hexdigest()
        try:
            if (found := _intact(folder, name, dtype)) is not None:
                return found
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{name[:32]}.lock"):
                if (found := _intact(folder, name, dtype)) is not None:  # another rank's work
                    return found
                return TokenFile(str(self._write(text.path, folder, name, dtype)), dtype)
        except UnicodeError:
            raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise DataError(f"Cannot write the token cache in {folder}: {error}.") from error

    def ids_of(self, file: IO[str]) -> Iterator[list[int]]:
        """The ids that the whole text would have, a chunk at a time.

        Each chunk is tokenised with its margins, and gives the tokens that start inside it.
        """
        windows, carried = _windows(file), 0  # characters that the last chunk's tokens covered
        while batch := list(islice(windows, _CHUNKS_AT_ONCE)):
            texts = [window.text for window in batch]
            encodings = self._backend.encode_batch(texts, add_special_tokens=False)
            for (text, start, end), encoding in zip(batch, encodings, strict=True):
                start += carried
                first, offset = _first_token_from(encoding, start, len(text))
                if start and offset != start:  # a run longer than the margin, cut out of phase
                    text, end = text[start:], end - start
                    encoding, first = self._backend.encode(text, add_special_tokens=False), 0
                if end == len(text):
                    yield encoding.ids[first:]
                    return
                last, offset = _first_token_from(encoding, end, len(text))
                yield encoding.ids[first:last]
                carried = offset - end

    @cached_property
    def _definition(self) -> str:
        return self._backend.to_str()

    def _write(self, source: Path, folder: Path, name: str, dtype: np.dtype) -> Path:
        partial, digest = folder / f".{name[:32]}.partial", hashlib.sha256()
        try:
            with source.open(encoding="utf-8-sig") as text, partial.open("wb") as file:
                for ids in self.ids_of(text):
                    digest.update(contents := np.array(ids, dtype).tobytes())
                    file.write(contents)
                if not file.tell():
                    raise DataError(f"{source} has no text.")
            return partial.replace(folder / f"{name[:32]}-{digest.hexdigest()[:16]}.ids")
        finally:
            partial.unlink(missing_ok=True)


class _Window(NamedTuple):
    """A chunk, `text[start:end]`, with its margins. Only the last has none after it."""

    text: str
    start: int
    end: int


def _windows(file: IO[str]) -> Iterator[_Window]:
    before, chunk = "", file.read(CHUNK)
    while len(following := file.read(CHUNK)) > MARGIN:
        yield _Window(before + chunk + following[:MARGIN], len(before), len(before + chunk))
        before, chunk = chunk[-MARGIN:], following
    text = before + chunk + following
    yield _Window(text, len(before), len(text))


def _first_token_from(encoding: Any, offset: int, length: int) -> tuple[int, int]:
    """The first token that starts at or after a character, and where it starts."""
    count = len(encoding)
    index = bisect_left(range(count), offset, key=lambda token: encoding.token_to_chars(token)[0])
    return index, encoding.token_to_chars(index)[0] if index < count else length


def _intact(folder: Path, name: str, dtype: np.dtype) -> TokenFile | None:
    """A cache's name ends in the hash of its own contents, so a damaged one is made again."""
    for path in folder.glob(f"{name[:32]}-*.ids"):
        size = path.stat().st_size
        if size and size % dtype.itemsize == 0:
            file = TokenFile(str(path), dtype)
            if file.digest.startswith(path.stem.partition("-")[2]):
                return file
    return None
