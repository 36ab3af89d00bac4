import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from runs import fit, miniature_images
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from gaugelab.datamodules import DataError, ImageFolders, decoding
from gaugelab.datamodules.augment import OPERATIONS, rand_augment
from gaugelab.datamodules.image_files import read_classes

ROOT = Path("images")


@pytest.fixture(autouse=True)
def names(_seed_and_scratch_folder):
    miniature_images(ROOT, 7)
    return read_classes(ROOT, "all")


def data(**options):
    module = ImageFolders(
        str(ROOT), **{"classes": "all", "image_size": 35, "batch_size": 4} | options
    )
    module.setup("fit")
    return module


def test_evaluation_is_torchvisions_image_folder():
    peer = ImageFolder(
        ROOT / "val", v2.Compose([v2.PILToTensor(), v2.Resize(40), v2.CenterCrop(35)])
    )
    images, labels = data().split("val")
    assert labels.tolist() == peer.targets
    assert torch.equal(images, torch.stack([image for image, _ in peer]))


def test_a_list_picks_classes_from_a_larger_tree_however_it_was_saved(names):
    assert len(read_classes(ROOT, "cmc")) == 100
    Path("list.txt").write_text(f"# mine\n{names[5]} \n\n{names[2]}", "utf-8-sig", newline="\r\n")
    module = data(classes="list.txt")
    assert (module.classes, module.split("train")[1].tolist()) == (
        [names[2], names[5]],
        [0, 0, 1, 1],
    )
    with pytest.raises(DataError, match=r"lacks 93 of the 100 classes.*--data.classes"):
        data(classes="cmc")


def test_a_messy_tree(names):
    folder = ROOT / "train" / names[0]
    (ROOT / "train" / ".ipynb_checkpoints").mkdir()
    for stray in (".DS_Store", "._0.JPEG", "Thumbs.db", "../notes.txt"):
        (folder / stray).write_text("stray")
    grey = Image.new("L", (40, 40), 100)
    grey.save(folder / "grey.JPG")
    grey.convert("CMYK").save(folder / "inks.jpeg")
    grey.convert("RGBA").save(folder / "misnamed.JPEG", "PNG")
    images, labels = data().split("train")
    assert labels.bincount().tolist() == [5] + [2] * 6
    assert (images[2:5].int() - 100).abs().max() <= 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named(names, workers):
    path = ROOT / "val" / names[1] / "0.JPEG"
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(DataError, match=f"^Cannot read the image {path}"):
        list(data(num_workers=workers).val_dataloader())


def test_a_flat_or_incomplete_validation_folder_is_explained(names):
    shutil.rmtree(ROOT / "val" / names[3])
    with pytest.raises(DataError, match=f"lacks 1 of the 7 classes, such as {names[3]}"):
        data()
    shutil.rmtree(ROOT / "val")
    (ROOT / "val").mkdir()
    with pytest.raises(DataError, match="a folder for each class"):
        data()


@pytest.fixture
def decoded(monkeypatch):
    calls, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: calls.append(args) or decode(*args))
    return calls


def test_the_cache_is_built_once_by_racing_ranks_and_is_never_stale(names, decoded):
    with ThreadPoolExecutor() as pool:
        modules = list(pool.map(lambda _: data(cache_dir="cache"), range(3)))
    cached = modules[0].split("train")
    assert len(decoded) == 21
    torch.testing.assert_close(cached, data().split("train"))
    data(cache_dir="small", cache_size=20)
    assert next(Path("small").glob("val-*.rgb")).stat().st_size == 7 * 20 * 22 * 3

    path = ROOT / "train" / names[0] / "0.JPEG"
    Image.new("RGB", (44, 40)).save(path)
    os.utime(path, (0, 0))
    assert not data(cache_dir="cache").split("train")[0][0].any()


def test_an_interrupted_or_truncated_cache_is_built_again(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupted)
        with pytest.raises(KeyboardInterrupt):
            data(cache_dir="cache")
    for _ in range(2):
        torch.testing.assert_close(data(cache_dir="cache").split("train"), data().split("train"))
        os.truncate(next(Path("cache").glob("train-*.rgb")), 1000)


@pytest.mark.parametrize("sign", [-1, 1])
def test_batched_rand_augment_is_torchvisions_on_each_image(sign):
    images = torch.randint(30, 220, (len(OPERATIONS), 3, 32, 32), dtype=torch.uint8)
    noise = (torch.arange(len(OPERATIONS))[:, None] + 0.5 + sign / 4) / len(OPERATIONS)
    order, peer = torch.randperm(len(images)), v2.RandAugment(fill=128)
    found = rand_augment(images[order], 9, noise[order])[order.argsort()]
    operations = peer._AUGMENTATION_SPACE.items()
    for image, ours, (name, (magnitudes, signed)) in zip(images, found, operations, strict=True):
        table = magnitudes(31, 32, 32)
        magnitude = 0 if table is None else float(table[9]) * (sign if signed else 1)
        theirs = peer._apply_image_or_video_transform(
            image, name, magnitude, peer.interpolation, peer._fill
        )
        assert (ours.int() - theirs).abs().max() <= 1, name


def test_the_whole_recipe_learns_colours_and_records_its_classes(names):
    options = ["--model.mixup=0.2", "--model.cutmix=0.2", "--data.batch_size=14", "--fisher=null"]
    options += ["--model.schedule.warmup_steps=0", "--trainer.val_check_interval=100"]
    assert fit("vit-quick", *options, steps=40)["val/accuracy"] > 0.8
    assert Path("run/classes.txt").read_text().split() == names
