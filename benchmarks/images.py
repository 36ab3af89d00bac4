"""Images into training from our cache, beside `ImageFolder` with the same augmentation.

Give it a tree with `train/` and `val/`, or it makes JPEGs of ImageNet's usual size.
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import DEVICE, race
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from gaugelab.datamodules import ImageFolders

BATCH, WORKERS = 128, torch.get_num_threads()


def make_tree(root: Path) -> Path:
    """Noise at several scales: 500 by 375 and about 100 kB a file."""
    rng = np.random.default_rng(0)
    for number in range(256):
        coarse = Image.fromarray(rng.integers(40, 216, (24, 32, 3), np.uint8)).resize((500, 375))
        pixels = np.asarray(coarse) + rng.integers(-20, 20, (375, 500, 1))
        folder = root / ("train" if number > 1 else "val") / f"class-{number % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.jpg", quality=90
        )
    return root


def theirs(root: Path, magnitude: int) -> Iterator[Tensor]:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    steps += [v2.RandAugment(magnitude=magnitude, fill=128)] if magnitude else []
    images = ImageFolder(root / "train", v2.Compose([*steps, v2.PILToTensor()]))
    endless = RandomSampler(images, replacement=True, num_samples=10**9)
    for batch, _ in DataLoader(images, BATCH, sampler=endless, num_workers=WORKERS):
        yield batch.to(DEVICE)


def ours(root: Path, magnitude: int, cache: Path) -> Iterator[Tensor]:
    settings = {"batch_size": BATCH, "rand_augment": magnitude, "num_workers": WORKERS}
    data = ImageFolders(str(root), "all", cache_dir=str(cache), **settings)
    data.setup("fit")
    for batch in data.train_dataloader():
        yield data.transfer_batch_to_device(batch, DEVICE, 0)[0]


def epoch(source: partial[Iterator[Tensor]], means: list[float]) -> None:
    """From a fresh loader, so that no worker runs ahead while the other contender is timed."""
    batches = source()
    means.append(sum(float(next(batches)[..., ::8, ::8].float().mean()) for _ in range(30)) / 30)
    batches.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[1]) if sys.argv[1:] else make_tree(Path(scratch, "tree"))
        for magnitude, name in ((9, "crop, flip and RandAugment"), (0, "crop and flip")):
            means: list[float] = []
            sources = {
                "ImageFolder": partial(theirs, root, magnitude),
                "gaugelab, cache built": partial(ours, root, magnitude, Path(scratch, "cache")),
            }
            contenders = {name: partial(epoch, source, means) for name, source in sources.items()}
            race(f"{30 * BATCH:,} images, {name}", contenders, rounds=2)
            assert max(means) - min(means) < 3, means  # grey levels: the draws differ
