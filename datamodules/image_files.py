"""A tree of class folders: which classes and files it has, and their pixels."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image
from rich.progress import track

from .errors import DataError

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
CMC_LIST = Path(__file__).with_name("imagenet100.txt")
_BUILD_CHUNK = 256  # images held at a time while a cache is built


def read_classes(root: Path, classes: str) -> list[str]:
    """The sorted class names: the `cmc` list, `all` folders of `root/train`, or a file's lines."""
    if classes == "all":
        names = [path.name for path in _visible(root / "train") if path.is_dir()]
    else:
        try:
            text = (CMC_LIST if classes == "cmc" else Path(classes).expanduser()).read_text(
                "utf-8-sig"
            )
        except (OSError, UnicodeError) as error:
            raise DataError(
                f"classes must be cmc, all or a UTF-8 file of names: {error}."
            ) from error
        names = [name for line in text.splitlines() if (name := line.partition("#")[0].strip())]
    if len(names) < 2 or len({*names}) < len(names):
        raise DataError(f"classes={classes} must give two or more names, and none twice.")
    return sorted(names)


class ImageFiles:
    """The images of one split, in a fixed order. One list of classes labels every split."""

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        present = {path.name for path in _visible(folder) if path.is_dir()}
        if missing := [name for name in classes if name not in present]:
            flat = " Its images must be sorted into a folder for each class." * (not present)
            raise DataError(
                f"{folder} lacks {len(missing)} of the {len(classes)} classes, such as "
                f"{missing[0]}.{flat or ' If this tree has another list, set --data.classes.'}"
            )
        names, labels = [], []
        for label, name in enumerate(classes):
            paths = [path for path in _visible(folder / name) if path.suffix.lower() in SUFFIXES]
            if not paths:
                raise DataError(f"{folder / name} has no images.")
            names += [os.fsencode(f"{name}/{path.name}") for path in paths]
            labels += [label] * len(paths)
        # Arrays: forked workers would each copy a list, as they touched its reference counts.
        self.folder, self._names, self.labels = folder, np.array(names), np.array(labels)
        self._cache: tuple[Path, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def pixels(self, index: int) -> np.ndarray:
        """One image as uint8 [height, width, 3]."""
        if self._cache is None:
            return self._decode(index)
        path, table = self._cache
        offset, height, width = table[index]
        return np.fromfile(path, np.uint8, height * width * 3, offset=offset).reshape(
            height, width, 3
        )

    def use_cache(self, folder: Path, side: int) -> None:
        """Read from a copy whose shorter sides are at most `side`, building it first if need be.

        Its name is a hash of every file's name, size and time, so a stale copy is never found.
        """
        digest = hashlib.sha256(str(side).encode())
        for index, name in enumerate(self._names):
            status = self._path(index).stat()
            digest.update(b"%s %d %d\n" % (name, status.st_size, status.st_mtime_ns))
        stem = folder / f"{self.folder.name}-{digest.hexdigest()[:16]}"
        pixels, table = Path(f"{stem}.rgb"), Path(f"{stem}.npy")

        def whole() -> bool:
            if not (table.exists() and pixels.exists()):
                return False
            offset, height, width = np.load(table)[-1]
            return pixels.stat().st_size == offset + height * width * 3

        try:
            if not whole():
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{stem}.lock"):
                    if not whole():  # else another rank built it while this one waited
                        self._build(pixels, table, side)
        except OSError as error:
            raise DataError(f"Cannot write the cache in {folder}: {error}.") from error
        self._cache = pixels, np.load(table)

    def _build(self, pixels: Path, table: Path, side: int) -> None:
        """The table appears last and at once: without it, the pixels count for nothing."""
        table.unlink(missing_ok=True)
        rows = np.empty((len(self), 3), np.int64)
        starts = range(0, len(self), _BUILD_CHUNK)
        with pixels.open("wb") as file, ThreadPoolExecutor() as pool:
            for start in track(starts, f"caching {self.folder.name}", transient=True):
                indices = range(start, min(len(self), start + _BUILD_CHUNK))
                for index, image in zip(
                    indices, pool.map(lambda i: self._decode(i, side), indices), strict=True
                ):
                    rows[index] = file.tell(), *image.shape[:2]
                    file.write(image.tobytes())
            file.flush()
            os.fsync(file.fileno())
        np.save(partial := table.with_suffix(".partial.npy"), rows)
        partial.replace(table)

    def _decode(self, index: int, side: int | None = None) -> np.ndarray:
        try:
            with Image.open(self._path(index)) as file:
                image = file.convert("RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise DataError(f"Cannot read the image {self._path(index)}: {error}.") from error
        if side and (factor := side / min(image.size)) < 1:
            size = round(image.width * factor), round(image.height * factor)
            image = image.resize(size, Image.Resampling.BILINEAR)
        return np.array(image)

    def _path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self._names[index])


def _visible(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. --data.root must hold train/ and val/.")
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
