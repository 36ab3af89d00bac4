import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import fit, miniature_images
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from gaugelab.datamodules import DataError, ImageFolders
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
    with pytest.warns(UserWarning, match="outside the class folders: 1, such as .*notes.txt$"):
        images, labels = data().split("train")
    assert labels.bincount().tolist() == [5] + [2] * 6
    assert (images[2:5].int() - 100).abs().max() <= 1


def test_a_hash_sign_starts_a_comment_only_after_a_space():
    Path("list.txt").write_text("# languages\nC#\nC # the old one\nF#\t# functional\n  #Go\n")
    assert read_classes(ROOT, "list.txt") == ["C", "C#", "F#"]


def test_subfolders_and_linked_folders_are_read_once_in_order(names):
    folder = ROOT / "train" / names[0]
    for path, grey in ((folder / "2019/june/a.png", 10), (Path("elsewhere/b.png"), 20)):
        path.parent.mkdir(parents=True)
        Image.new("L", (40, 40), grey).save(path)
    (folder / "linked").symlink_to(Path("elsewhere").absolute())
    for name, target in (("loop", "."), ("up", ".."), ("root", "../.."), ("twice", "2019")):
        (folder / name).symlink_to(target)
    with pytest.warns(UserWarning, match="read already: 4"):
        images, labels = data().split("train")
    assert labels.bincount().tolist() == [4] + [2] * 6
    assert images[2:4, 0, 0, 0].tolist() == [10, 20]


def test_what_is_left_out_is_counted_once_and_system_files_are_not(names, recwarn):
    folder = ROOT / "train" / names[0]
    for silent in (".DS_Store", "Thumbs.db", "desktop.ini", "@eaDir/0.JPEG", ".cache/0.JPEG"):
        (folder / silent).parent.mkdir(exist_ok=True)
        (folder / silent).touch()
    data()
    assert not recwarn
    for stray in ("a.heic", "features.h5", "png"):
        (folder / stray).touch()
    (folder / "more").symlink_to("nowhere")
    (ROOT / "val" / "zebra").mkdir()
    module = data()
    module.setup("validate")
    module.state_dict()
    (warning,) = recwarn
    assert str(warning.message).splitlines()[1:] == [
        f"  files of no image format that Pillow reads: 3, such as {folder / 'a.heic'}",
        f"  dead links: 1, such as {folder / 'more'}",
        f"  classes that train/ lacks: 1, such as {ROOT / 'val' / 'zebra'}",
    ]


@pytest.mark.parametrize("cache_dir", [None, "cache"])
@pytest.mark.parametrize("target", ["nowhere.jpg", "dead.jpg"])
def test_a_dead_link_to_an_image_is_named_at_the_start(names, cache_dir, target):
    (ROOT / "train" / names[0] / "dead.jpg").symlink_to(target)
    with pytest.raises(DataError, match=r"dead\.jpg: it is a dead link"):
        data(cache_dir=cache_dir)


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
    calls, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: calls.append(path) or open_image(path))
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


@pytest.mark.parametrize("part", ["pixels", "table"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda old: b"",
        lambda old: bytes(len(old)),
        lambda old: old[: len(old) // 2].ljust(len(old), b"\x01"),
    ],
    ids=["emptied", "zeroed", "half overwritten"],
)
def test_a_damaged_cache_gives_the_right_pixels_and_is_built_again(part, damage, decoded):
    expected = data(cache_dir="cache").split("train")
    files = [path for path in Path("cache").glob("train-*") if path.suffix != ".lock"]
    (path,) = (path for path in files if (path.suffix == ".rgb") == (part == "pixels"))
    path.write_bytes(damage(path.read_bytes()))
    torch.testing.assert_close(data(cache_dir="cache").split("train"), expected)
    module = data(cache_dir="cache")
    decoded.clear()
    torch.testing.assert_close(module.split("train"), expected)
    assert not decoded


def test_the_cache_follows_the_bytes_and_not_the_file_times(names, decoded):
    first, second = (ROOT / "train" / name / "x.bmp" for name in names[:2])
    for path, grey in ((first, 10), (second, 20)):
        Image.new("L", (40, 40), grey).save(path)
        os.utime(path, (0, 0))
    data(cache_dir="cache")
    decoded.clear()
    os.utime(second, (9, 9))
    data(cache_dir="cache")
    assert not decoded
    first.write_bytes(second.read_bytes())
    for path in (first, second):
        os.utime(path, (0, 0))
    assert (data(cache_dir="cache").split("train")[0][2] == 20).all()


def test_a_cache_from_the_first_decoder_is_not_used():
    digest = hashlib.sha256(b"256")
    for path in sorted(ROOT.glob("val/*/*")):
        name, stat = bytes(path.relative_to(ROOT / "val")), path.stat()
        digest.update(b"%s %d %d\n" % (name, stat.st_size, stat.st_mtime_ns))
    Path("cache").mkdir()
    stem = f"cache/val-{digest.hexdigest()[:16]}"
    Path(f"{stem}.rgb").write_bytes(b"\xff" * 7 * 3)
    np.save(f"{stem}.npy", [(3 * index, 1, 1) for index in range(7)])
    torch.testing.assert_close(data(cache_dir="cache").split("val"), data().split("val"))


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
