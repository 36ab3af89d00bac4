"""A tree of class folders: which classes and files it has."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

from . import decoding
from .digests import remembered
from .errors import DataError

CMC_LIST = Path(__file__).with_name("imagenet100.txt")
_COMMENT = re.compile(r"(^|\s)#.*")  # as in YAML and the shell, so that C# is a name
_SYSTEM_FILES = {"__macosx", "@eadir", "desktop.ini", "thumbs.db"}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_HASH_CHUNK = 256  # files that a thread hashes at a time


def is_flat(root: Path) -> bool:
    """Whether the folders in `root` are classes, and not splits. A class may be called `train`."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder.")
    names = {entry.name.lower() for entry in _visible(root) if entry.is_dir()}
    train = _visible(root / "train") if (root / "train").is_dir() else []
    return len(names & _SPLIT_NAMES) < 2 and not any(entry.is_dir() for entry in train)


def images_in(place: Path) -> list[Path]:
    """A file itself, or else the images in a folder and below it, sorted."""
    if place.is_file():
        return [place]
    if not place.is_dir():
        raise DataError(f"There is no file or folder {place}.")
    found = [place / name for name in _walk(place, "", set(), defaultdict(list))]
    if not found:
        raise DataError(f"{place} has no images.")
    return found


def read_classes(root: Path, classes: str | Sequence[str]) -> list[str]:
    """The sorted class names: the `cmc` list, `all` folders, a file's lines, or those given."""
    if not isinstance(classes, str):
        names = list(classes)
    elif classes == "all":
        folder = root if is_flat(root) else root / "train"
        names = [entry.name for entry in _visible(folder) if Path(entry).is_dir()]
    else:
        try:
            text = (CMC_LIST if classes == "cmc" else Path(classes).expanduser()).read_text(
                "utf-8-sig"
            )
        except (OSError, UnicodeError) as error:
            raise DataError(
                f"classes must be cmc, all or a UTF-8 file of names: {error}."
            ) from error
        names = [name for line in text.splitlines() if (name := _COMMENT.sub("", line).strip())]
    if len(names) < 2 or len({*names}) < len(names):
        raise DataError(f"classes={classes} must give two or more names, and none twice.")
    return sorted(names)


class ImageFiles:
    """The images of one folder, in a fixed order. One list of classes labels every split.

    Attributes:
        labels: Each image's place in the list of classes.
        left_out: The paths that are not read, under a description of each kind.
        other_classes: The folders that the list does not name.
    """

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        self.folder = folder
        self.left_out: defaultdict[str, list[Path]] = defaultdict(list)
        present = set()
        for path in map(Path, _visible(folder)):
            if path.is_dir():
                present.add(path.name)
            else:
                kind = "files outside the class folders" if path.exists() else "dead links"
                self.left_out[kind].append(path)
        if missing := [name for name in classes if name not in present]:
            flat = " Its images must be sorted into a folder for each class." * (not present)
            raise DataError(
                f"{folder} lacks {len(missing)} of the {len(classes)} classes, such as "
                f"{missing[0]}.{flat or ' If this tree has another list, set --data.classes.'}"
            )
        self.other_classes = [folder / name for name in sorted(present - {*classes})]

        names, labels = [], []
        for label, name in enumerate(classes):
            # A link back to a folder above would bring in the other classes and splits.
            top = (folder / name).absolute()
            above = {*top.resolve().parents, *(path.resolve() for path in top.parents)}
            try:
                found = [
                    os.fsencode(image) for image in _walk(folder, f"{name}/", above, self.left_out)
                ]
            except OSError as error:
                raise DataError(f"Cannot list {folder / name}: {error}.") from error
            if not found:
                raise DataError(f"{folder / name} has no images.")
            names += found
            labels += [label] * len(found)
        # Arrays: forked workers would each copy a list, as they touched its reference counts.
        self._names, self.labels = np.array(names), np.array(labels)

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self._names[index])

    def pixels(self, index: int) -> np.ndarray:
        """One image as uint8 [height, width, 3]."""
        return decoding.decode(self.path(index))

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of every file's SHA-256, in order. Names and labels are no part of it."""
        folder = self.folder.resolve()

        def paths() -> Iterator[Path]:
            return (folder / os.fsdecode(name) for name in self._names)

        try:
            return remembered("files 1", paths, self._hash_files)
        except OSError as error:
            raise DataError(f"Cannot read the images in {self.folder}: {error}.") from error

    def _hash_files(self) -> str:
        def hash_chunk(start: int) -> bytes:
            digests = b""
            for index in range(start, min(len(self), start + _HASH_CHUNK)):
                with self.path(index).open("rb") as file:
                    digests += hashlib.file_digest(file, "sha256").digest()
            return digests

        digest = hashlib.sha256()
        with ThreadPoolExecutor() as pool:
            for digests in pool.map(hash_chunk, range(0, len(self), _HASH_CHUNK)):
                digest.update(digests)
        return digest.hexdigest()


def _walk(
    top: Path, prefix: str, visited: set[Path], left_out: defaultdict[str, list[Path]]
) -> Iterator[str]:
    """The images in `top / prefix` and below it, from `top`: depth first, and sorted by name."""
    folder = top / prefix
    real = folder.resolve()
    if real in visited:
        left_out["links to folders that are read already"].append(folder)
        return
    visited.add(real)
    for entry in _visible(folder):
        is_image = entry.name[entry.name.rfind(".") :].lower() in decoding.suffixes()
        if entry.is_symlink() and not Path(entry).exists():
            if is_image:
                raise DataError(f"Cannot read the image {entry.path}: it is a dead link.")
            left_out["dead links"].append(Path(entry))
        elif entry.is_dir():
            yield from _walk(top, f"{prefix}{entry.name}/", visited, left_out)
        elif is_image and entry.is_file():
            yield prefix + entry.name
        else:
            left_out["files of no image format that Pillow reads"].append(Path(entry))


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [
                entry
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES
            ]
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DataError(
            f"{folder} is not a folder. --data.root must hold train/ and val/, or else "
            "a folder for each class."
        ) from error
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error}.") from error
    return sorted(shown, key=lambda entry: entry.name)
