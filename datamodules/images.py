"""ImageNet-100, or any other tree of class folders."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from . import decoding, fingerprints
from .errors import DataError
from .image_cache import ImageCache
from .image_files import ImageFiles, images_in, is_flat, read_classes
from .stream import (
    HOLD_OUT_BY_FRACTION,
    Batch,
    Batches,
    Split,
    StreamDataModule,
    checked_test_fraction,
    seeded,
    send,
)
from .workers import load_in_workers

_OWN_RESIZING = {"crop_pct": 0.875, "crop_mode": "center", "interpolation": "bilinear"}


class _Subset(NamedTuple):
    """A split: the images of one folder at these indices."""

    files: ImageFiles
    indices: np.ndarray


class ImageFolders(StreamDataModule):
    """Batches of uint8 images and labels from `root/train/<class>/` and `root/val/<class>/`.

    A flat folder, `root/<class>/`, is split by `val_fraction` and `split_seed`. The test split is
    a share of the held-out images under `test_fraction`, and else `root/test/<class>/`.
    Workers decode and crop. RandAugment takes whole batches, on the GPU or else in the workers.

    Args:
        root: A full ImageNet tree, or one with just the wanted classes.
        classes: `cmc` for the usual ImageNet-100, `all` folders, a file of names, or a list.
        image_size: Side of the square that the model sees. Null takes the model's own.
        batch_size: Images in a step, over all devices.
        min_crop: The smallest share of an image's area that a random crop takes.
        rand_augment: RandAugment's magnitude, from 0 (off) to 30, for two operations an image.
        cache_dir: Where to keep decoded, resized copies. None decodes every time.
        cache_size: The shorter side of a cached image. ImageNet-100 at 256 takes about 35 GB.
        num_workers: Loader processes for each device.
        test_fraction: The share of each class in `val/` to test on; the rest is for validation.
        split_seed: Decides which images those are, whatever the run's seed.
        val_fraction: The share of each class that a flat folder holds out.
        resizing: timm's `crop_pct`, `crop_mode` and `interpolation`; a pretrained model brings its
            own. By default, evaluation takes the central 87.5% and resizes bilinearly.
    """

    on_device = False
    same_for_every_seed = True
    how_to_hold_out = f"{HOLD_OUT_BY_FRACTION}, add a folder test/<class>/ beside val/"

    def __init__(
        self,
        root: str | None = None,
        classes: list[str] | str = "cmc",
        image_size: int | None = 224,
        batch_size: int = 256,
        min_crop: float = 0.08,
        rand_augment: float = 9.0,
        cache_dir: str | None = None,
        cache_size: int = 256,
        num_workers: int = 0,
        test_fraction: float = 0.0,
        split_seed: int = 0,
        val_fraction: float = 0.2,
        resizing: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(batch_size)
        if image_size is None:
            raise DataError("This model has no image size of its own: set --data.image_size.")
        if not 0 < val_fraction < 1:
            raise DataError(f"val_fraction must be above 0 and below 1, not {val_fraction}.")
        if unknown := [name for name in resizing or () if name not in _OWN_RESIZING]:
            raise DataError(f"resizing takes {', '.join(_OWN_RESIZING)}, and not {unknown[0]}.")
        self.resizing, self._resizes_as_timm = _OWN_RESIZING | (resizing or {}), bool(resizing)
        self._val_fraction = val_fraction
        if not (0 < min_crop <= 1 and 0 <= rand_augment <= 30):
            raise DataError(
                "min_crop must be above 0 and at most 1, and rand_augment from 0 to 30."
            )
        if not (0 < image_size <= 4096 and cache_size > 0 and num_workers >= 0):
            raise DataError(
                "image_size must be from 1 to 4,096, cache_size positive, num_workers 0 or more."
            )
        if root is None and classes == "all":
            raise DataError(_NO_ROOT)
        self.root = None if root is None else Path(root).expanduser()
        self.classes = read_classes(self.root or Path(), classes)
        self.num_classes, self.image_size = len(self.classes), image_size
        self.eval_batch_size = min(batch_size, 128)
        self._min_crop, self._magnitude, self._workers = min_crop, rand_augment, num_workers
        self._cache_dir, self._cache_size = cache_dir, cache_size
        self.test_fraction, self._split_seed = checked_test_fraction(test_fraction), split_seed
        self._tests_on_held_out = test_fraction > 0
        self._all_classes = classes == "all"
        self._for_gpu = False  # which then does RandAugment; `load` finds out
        self._caches: dict[Path, ImageCache] = {}

    def prepare_data(self) -> None:
        self.setup("fit")

    def setup(self, stage: str) -> None:
        for subset in self._splits.values():
            self._source(subset.files)
        if stage in ("test", "predict") and self.size("test"):
            self._source(self._subset("test").files)

    def size(self, split: Split) -> int:
        if split not in self._splits and not isinstance(self._test_folder, _Subset):
            return 0
        return len(self._subset(split).indices)

    def batch(self, split: Split, indices: Tensor) -> Batch:
        images, labels = self._read(split, indices)
        return self._evaluation_crops(images), labels

    def find_inputs(self, place: Path) -> list[Path]:
        """The image at `place`, or those in that folder."""
        return images_in(place)

    def read_inputs(self, paths: Iterable[Path]) -> Tensor:
        """Image files as one batch, cropped as for evaluation."""
        side = None if self._cache_dir is None else self._cache_size
        pixels = (decoding.decode(path, side) for path in paths)
        return self._evaluation_crops(torch.from_numpy(image).permute(2, 0, 1) for image in pixels)

    def train_batch(self, indices: Tensor, share: slice, step: int) -> Batch:
        from .augment import rand_augment, random_crop

        noise = torch.rand(len(indices), 7, generator=seeded(self.order_seed, step, 1))[share]
        images, labels = self._read("train", indices[share])
        crops = [
            random_crop(
                image, self.image_size, self._min_crop, numbers, self.resizing["interpolation"]
            )
            for image, numbers in zip(images, noise.tolist(), strict=True)
        ]
        if not self._magnitude:
            return torch.stack(crops), labels
        if self._for_gpu:
            return torch.stack(crops), labels, noise[:, 5:]
        return rand_augment(torch.stack(crops), self._magnitude, noise[:, 5:]), labels

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Batch:
        from .augment import rand_augment

        images, labels = (send(tensor, device) for tensor in batch[:2])
        if len(batch) > 2:
            images = rand_augment(images, self._magnitude, batch[2])
        return images, labels

    def load(
        self, make: Callable[..., Batch], requests: Iterable[tuple[Any, ...]]
    ) -> Iterator[Batch]:
        self._for_gpu = self._trains_on_accelerator()
        if self._workers and getattr(make, "__self__", None) is self:
            # A worker that is not forked gets a pickle, which cannot hold the trainer.
            alone = copy.copy(self)
            alone.trainer = None
            make = getattr(alone, make.__name__)
        pin_memory = self._for_gpu and torch.cuda.is_available()
        return load_in_workers(make, requests, self._workers, pin_memory)

    def predict_dataloader(self) -> Batches:
        if not self.size("test") and isinstance(self._test_folder, DataError):
            rank_zero_warn(f"Predicting on val/, since test/ cannot be used. {self._test_folder}")
        return super().predict_dataloader()

    def hash_content(self) -> str:
        """The classes, and each image's split, label, place and bytes.

        `test/` is no part of it: training never reads that folder, so it may be added later.
        """
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split, (files, indices) in self._splits.items():
            digest.update(f"{split} {len(indices)} {files.digest}".encode())
            digest.update(np.stack([indices, files.labels[indices]]).astype("<i8").tobytes())
        return digest.hexdigest()

    def _evaluation_crops(self, images: Iterable[Tensor]) -> Tensor:
        from .augment import centre_crop, timm_crop  # torchvision takes a second to import

        if self._resizes_as_timm:
            return torch.stack([*map(timm_crop(self.image_size, self.resizing), images)])
        return torch.stack([centre_crop(image, self.image_size) for image in images])

    def _format_1_fingerprint(self) -> Any:
        train, val = self._splits["train"].files, self._splits["val"].files
        return fingerprints.of_images(self.classes, train, val)

    @cached_property
    def _splits(self) -> dict[Split, _Subset]:
        """The splits that come from `train/` and `val/`, or from a flat folder."""
        if self.root is None:
            raise DataError(_NO_ROOT)
        if is_flat(self.root):
            if self.root.name == "train" and (self.root.parent / "val").is_dir():
                raise DataError(f"{self.root} has val/ beside it. Give {self.root.parent} as root.")
            folders = [ImageFiles(self.root, self.classes)]
            train, val = self._divide(_whole(folders[0]), self._val_fraction, "val_fraction")
            rank_zero_info(f"Holding out {len(val.indices):,} of the images in {self.root}.")
        else:
            folders = [ImageFiles(self.root / name, self.classes) for name in ("train", "val")]
            train, val = map(_whole, folders)
        splits: dict[Split, _Subset] = {"train": train, "val": val}
        if self.test_fraction:
            splits["val"], splits["test"] = self._divide(val, self.test_fraction, "test_fraction")
            if len(folders) > 1 and (self.root / "test").is_dir():
                rank_zero_warn(f"{self.root / 'test'} is left out, since test_fraction is set.")
        self._report_left_out(*folders)
        return splits

    def _divide(self, whole: _Subset, fraction: float, option: str) -> tuple[_Subset, _Subset]:
        """What is left, and `fraction` of each class."""
        files, indices = whole
        taken = _stratified(files.labels[indices], fraction, self._split_seed)
        if not taken.any():
            raise DataError(f"{option} needs two images of a class in {files.folder}.")
        return _Subset(files, indices[~taken]), _Subset(files, indices[taken])

    @cached_property
    def _test_folder(self) -> _Subset | DataError | None:
        """The images of `test/`, or why they are no test split, or None without that folder."""
        if self.root is None or not (self.root / "test").is_dir() or is_flat(self.root):
            return None
        try:
            files = ImageFiles(self.root / "test", self.classes)
            for other, _ in self._splits.values():
                if len(files) == len(other) and files.digest == other.digest:
                    raise DataError(f"{files.folder} holds the same images as {other.folder}.")
        except DataError as error:
            return error
        self._report_left_out(files)
        return _whole(files)

    def _subset(self, split: Split) -> _Subset:
        if split in self._splits:
            return self._splits[split]
        if split == "test" and isinstance(self._test_folder, _Subset):
            return self._test_folder
        raise self._missing(split)

    def _missing(self, split: Split) -> DataError:
        missing = super()._missing(split)
        if isinstance(self._test_folder, DataError):
            return DataError(f"{missing} {self._test_folder}")
        return missing

    def _report_left_out(self, *folders: ImageFiles) -> None:
        counts = []
        for files in folders:
            left_out = dict(files.left_out)
            if self._all_classes and files.other_classes:  # a list leaves classes out on purpose
                left_out["classes that train/ lacks"] = files.other_classes
            counts += [
                f"{kind}: {len(paths):,}, such as {paths[0]}" for kind, paths in left_out.items()
            ]
        if counts:
            rank_zero_warn("\n  ".join([f"Left out of {self.root}:", *counts]))

    def _source(self, files: ImageFiles) -> ImageFiles | ImageCache:
        """Where a folder's pixels are read from. Its cache is built on the first call."""
        if self._cache_dir is None:
            return files
        if files.folder not in self._caches:
            folder = Path(self._cache_dir).expanduser()
            self._caches[files.folder] = ImageCache(files, folder, self._cache_size)
        return self._caches[files.folder]

    def _trains_on_accelerator(self) -> bool:
        if self.trainer is None:
            return torch.cuda.is_available()
        return self.trainer.strategy.root_device.type != "cpu"

    def _read(self, split: Split, indices: Tensor) -> tuple[Iterator[Tensor], Tensor]:
        files, members = self._subset(split)
        source, chosen = self._source(files), members[indices.numpy()]
        images = (torch.from_numpy(source.pixels(i)).permute(2, 0, 1) for i in chosen.tolist())
        return images, torch.from_numpy(files.labels[chosen])


def _whole(files: ImageFiles) -> _Subset:
    return _Subset(files, np.arange(len(files)))


def _stratified(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of `fraction` of each class: at least one image, but never a class's last."""
    chosen = np.zeros(len(labels), bool)
    for label in np.unique(labels).tolist():
        members = np.flatnonzero(labels == label)
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        order = torch.randperm(len(members), generator=seeded(seed, label)).numpy()
        chosen[members[order[:count]]] = True
    return chosen


_NO_ROOT = "Name the folder that holds the classes, or train/ and val/, with --data.root."
