"""ImageNet-100, or any other tree of class folders."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .errors import DataError
from .image_files import ImageFiles, read_classes
from .stream import Batch, Split, StreamDataModule, seeded


class ImageFolders(StreamDataModule):
    """Batches of uint8 images and labels from `root/train/<class>/` and `root/val/<class>/`.

    Workers decode and crop. RandAugment takes whole batches, on the GPU or else in the workers.

    Args:
        root: A full ImageNet tree, or one with just the wanted classes.
        classes: `cmc` for the usual ImageNet-100, `all` for every folder, or a file of names.
        image_size: Side of the square that the model sees.
        batch_size: Images in a step, over all devices.
        min_crop: The smallest share of an image's area that a random crop takes.
        rand_augment: RandAugment's magnitude, from 0 (off) to 30, for two operations an image.
        cache_dir: Where to keep decoded, resized copies. None decodes every time.
        cache_size: The shorter side of a cached image. ImageNet-100 at 256 takes about 35 GB.
        num_workers: Loader processes for each device.
    """

    on_device = False

    def __init__(
        self,
        root: str | None = None,
        classes: str = "cmc",
        image_size: int = 224,
        batch_size: int = 256,
        min_crop: float = 0.08,
        rand_augment: float = 9.0,
        cache_dir: str | None = None,
        cache_size: int = 256,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size)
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
        self._files: dict[str, ImageFiles] = {}

    def prepare_data(self) -> None:
        self.setup("fit")

    def setup(self, stage: str) -> None:
        if self.root is None:
            raise DataError(_NO_ROOT)
        if not self._files:
            files = {
                split: ImageFiles(self.root / split, self.classes) for split in ("train", "val")
            }
            if self._cache_dir is not None:
                for images in files.values():
                    images.use_cache(Path(self._cache_dir).expanduser(), self._cache_size)
            self._files = files | {"test": files["val"]}

    def size(self, split: Split) -> int:
        return len(self._files[split])

    def batch(self, split: Split, indices: Tensor) -> Batch:
        from .augment import centre_crop  # torchvision: a second that other tasks need not pay

        images, labels = self._read(split, indices)
        return torch.stack([centre_crop(image, self.image_size) for image in images]), labels

    def train_batch(self, indices: Tensor, share: slice, step: int) -> Batch:
        from .augment import rand_augment, random_crop

        noise = torch.rand(len(indices), 7, generator=seeded(self.order_seed, step, 1))[share]
        images, labels = self._read("train", indices[share])
        crops = [
            random_crop(image, self.image_size, self._min_crop, numbers)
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

        images, labels = (
            tensor.to(device, non_blocking=device.type == "cuda") for tensor in batch[:2]
        )
        if len(batch) > 2:
            images = rand_augment(images, self._magnitude, batch[2])
        return images, labels

    def load(
        self, make: Callable[..., Batch], requests: Iterable[tuple[Any, ...]]
    ) -> Iterator[Batch]:
        loader = DataLoader(
            _Calls(make),
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            pin_memory=self._for_gpu,
            worker_init_fn=_leave_signals_to_the_parent,
            generator=seeded(0),
        )
        for batch in loader:
            if isinstance(batch, DataError):
                raise batch
            yield batch

    def fingerprint(self) -> Any:
        return [self.classes, self.size("train"), self.size("val")]

    @property
    def _for_gpu(self) -> bool:
        if self.trainer is None:
            return torch.cuda.is_available()
        return self.trainer.strategy.root_device.type == "cuda"

    def _read(self, split: Split, indices: Tensor) -> tuple[Iterator[Tensor], Tensor]:
        files = self._files[split]
        images = (torch.from_numpy(files.pixels(i)).permute(2, 0, 1) for i in indices.tolist())
        return images, torch.from_numpy(files.labels[indices.numpy()])


_NO_ROOT = "Name the folder that holds train/ and val/, with --data.root."


class _Calls(Dataset[Any]):
    """Has workers call a function. A user's mistake is handed back, without their traceback."""

    def __init__(self, function: Callable[..., Batch]) -> None:
        self._function = function

    def __getitem__(self, index: tuple[Any, ...]) -> Batch | DataError:
        try:
            return self._function(*index)
        except DataError as error:
            return error


def _leave_signals_to_the_parent(worker: int) -> None:
    """A terminal or a scheduler signals every process, but the parent needs its workers to save."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    stops, parent = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}, os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo(stops).si_pid != parent:
            continue
        os._exit(0)

    threading.Thread(target=obey_only_the_parent, daemon=True).start()
