"""A run recognises its data by content, and reads large data only once to do so."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import miniature_images, miniature_mnist, small

from gaugelab import datamodules
from gaugelab.datamodules import (
    DataError,
    ImageFolders,
    IntegerSums,
    MnistArithmetic,
    ModularTable,
    Operation,
    OrdinalPairs,
    StreamDataModule,
    TeacherRegression,
    TensorDataModule,
    TextFile,
)

FORMAT_1 = Path(__file__).resolve().parents[1] / "checkpoints" / "format-1"
TEXT = b"".join(b"line %d of the text\n" % n for n in range(20_000))


def restore(state, data):
    data.setup("fit")
    data.load_state_dict(state)


def state_of(data):
    data.setup("fit")
    return data.state_dict()


def refused():
    return pytest.raises(DataError, match=r"^This is not the data that the run was trained on: ")


def images(root="images", **options):
    return ImageFolders(root, **{"classes": "all"} | options)


def swap(first, second):
    first.rename("spare")
    second.rename(first)
    Path("spare").rename(second)


@pytest.fixture
def tree():
    miniature_images(Path("images"), 3)
    return sorted(Path("images/train").iterdir())


@pytest.mark.parametrize("place", [1, len(TEXT) // 2 + 1, -2])
def test_one_changed_byte_makes_another_text(place):
    Path("a.txt").write_bytes(TEXT)
    state, edited = state_of(TextFile("a.txt")), bytearray(TEXT)
    edited[place] = ord("#")
    Path("a.txt").write_bytes(edited)
    with refused():
        restore(state, TextFile("a.txt"))


SAVED = {
    "copy": TEXT,
    "windows": b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"),
    "mac": TEXT.replace(b"\n", b"\r"),
    "late": TEXT[:100_000] + TEXT[100_000:].replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_text_is_the_same_wherever_and_however_it_is_saved(how):
    Path("a.txt").write_bytes(TEXT)
    Path("b.txt").write_bytes(SAVED[how])
    clean, other = TextFile("a.txt"), TextFile("b.txt")
    restore(state_of(clean), other)
    for split in ("train", "val"):
        torch.testing.assert_close(other.split(split), clean.split(split))


def test_line_ends_are_plain_across_the_chunks_of_a_long_text():
    Path("a.txt").write_bytes(b"\n" + b"ab\n" * 10**6)
    Path("b.txt").write_bytes(b"\r\n" + b"ab\r\n" * 10**6)
    Path("c.txt").write_bytes(b"\n" + b"ab\r\n" * 10**6)  # every fourth byte is a CR
    Path("c.bin").write_bytes(Path("c.txt").read_bytes())
    a, b, c, binary = (TextFile(n).content_hash() for n in ("a.txt", "b.txt", "c.txt", "c.bin"))
    assert a == b == c != binary


def test_a_text_divided_elsewhere_is_other_data():
    Path("a.txt").write_bytes(TEXT)
    with refused():
        TextFile("a.txt", val_fraction=0.5).load_state_dict(TextFile("a.txt").state_dict())


CHANGES = {
    "classes swapped": lambda a, b: swap(a, b),
    "images reordered": lambda a, b: swap(a / "0.JPEG", a / "1.JPEG"),
    "splits swapped": lambda a, b: swap(a / "0.JPEG", Path("images/val", a.name, "0.JPEG")),
    "image relabelled": lambda a, b: (a / "1.JPEG").rename(b / "!.JPEG"),  # its place is the same
    "image edited": lambda a, b: Image.new("RGB", (44, 40)).save(a / "0.JPEG"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_tree_is_other_data(tree, change):
    state = state_of(images())
    CHANGES[change](*tree[:2])
    with refused():
        restore(state, images())


def test_a_tree_is_known_without_setup_after_a_move_and_with_a_new_test_folder(tree):
    state = images(cache_dir="cache").state_dict()
    assert not Path("cache").exists()
    shutil.copytree("images", "moved", copy_function=shutil.copy)
    shutil.copytree("images/train", "moved/test")
    moved = images("moved")
    moved.load_state_dict(state | {"order_seed": 5})
    assert moved.order_seed == 5
    Path("two.txt").write_text(f"{tree[0].name}\n{tree[1].name}")
    with refused():
        images(classes="two.txt").load_state_dict(state)


def test_an_edited_operation_is_another_table():
    class Affine(Operation):
        def __init__(self, offset):
            self.offset = offset

        def answer(self, a, b, modulus):
            return a + b + self.offset

    state = state_of(ModularTable(7, Affine(1)))
    restore(state, ModularTable(7, Affine(1)))
    with refused():
        restore(state, ModularTable(7, Affine(2)))


def test_mnist_is_known_by_its_pixels():
    miniature_mnist(Path("data"))
    state = state_of(MnistArithmetic(val_size=11))
    MnistArithmetic(val_size=11).load_state_dict(state)
    path = Path("data/MNIST/raw/train-images-idx3-ubyte")
    path.write_bytes(path.read_bytes()[:-1] + b"\xfe")
    with refused():
        restore(state, MnistArithmetic(val_size=11))


@pytest.mark.parametrize(
    ("make", "same"),
    [
        (lambda: ModularTable(7), True),
        (lambda: IntegerSums(pairs=50), True),
        (lambda: OrdinalPairs(split_seed=3), True),
        (OrdinalPairs, False),
    ],
)
def test_a_task_says_whether_the_seed_changes_it(make, same):
    first = make().state_dict()
    torch.manual_seed(1)
    assert first["same_for_every_seed"] == (first["content_hash"] == make().content_hash()) == same


def test_a_teachers_round_off_is_no_part_of_its_identity():
    state, other = TeacherRegression().state_dict(), TeacherRegression()
    other.tensors["train"][1].mul_(1 + 1e-7)
    other.load_state_dict(state)
    assert state["content_hash"] is None


def test_a_users_tensors_may_be_made_in_setup_and_have_any_layout():
    class Late(TensorDataModule):
        def setup(self, stage):
            x = torch.randn(4, 3)
            columns = x.T.bfloat16(), x[0] > 0, x[:3, 0], x[:1, 1], x[:0]
            self.tensors = {"train": columns, "val": columns}

    before = torch.get_rng_state()
    first = Late(None).content_hash()
    assert torch.equal(torch.get_rng_state(), before)
    assert first == Late(None).content_hash()
    torch.manual_seed(1)
    assert first != Late(None).content_hash()


def test_a_users_own_fingerprint_is_still_checked():
    class Own(StreamDataModule):
        size = batch = None
        test_fraction = 0.2

        def fingerprint(self):
            return [Path("own").read_text()]

    Path("own").write_text("one")
    states = Own(1).state_dict(), {"order_seed": 0, "fingerprint": ["one"]}
    for state in states:
        Own(1).load_state_dict(state)
    Path("own").write_text("two")
    for state in states:
        with refused():
            Own(1).load_state_dict(state)


def kept_state(config, name):
    small(config)  # writes the miniature data
    return torch.load(FORMAT_1 / f"{config}.ckpt", weights_only=True)[name]


def test_a_format_1_checkpoint_knows_its_text():
    state = kept_state("lm-quick", "TextFile")
    TextFile("text.txt").load_state_dict(state)
    Path("text.txt").write_text(Path("text.txt").read_text().replace("times", "TIMES"))
    with refused():
        TextFile("text.txt").load_state_dict(state)


def test_a_format_1_checkpoint_of_a_text_with_late_carriage_returns_loads():
    Path("a.txt").write_bytes(SAVED["late"])
    state = {"order_seed": 0, "fingerprint": [417865, 46430, 2000201555, 3567960632]}
    with pytest.warns(UserWarning, match="with its carriage returns"):
        TextFile("a.txt").load_state_dict(state)


def test_a_format_1_checkpoint_knows_its_images():
    state = kept_state("vit-quick", "ImageFolders")
    images().load_state_dict(state)
    folder = min(Path("images/train").iterdir())
    Image.new("RGB", (9, 9)).save(folder / "unread.gif")
    with pytest.warns(UserWarning, match="without 1 of the images"):
        images().load_state_dict(state)
    (folder / "0.JPEG").unlink()
    with refused():
        images().load_state_dict(state)


def test_a_format_1_run_cannot_be_tested_on_what_it_validated_on():
    state = kept_state("clock", "ModularTable")
    ModularTable(13).load_state_dict(state)
    with refused():
        ModularTable(13, test_fraction=0.5).load_state_dict(state)


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """Makes all data count as large, and lists each data file that is opened to be hashed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr(datamodules.digests, "LARGE_BYTES", 0)
    monkeypatch.setattr(datamodules.digests, "CLOCK_TICK", 0.05)
    Path("a.txt").write_bytes(TEXT)
    opened, open_path = [], Path.open

    def record(path, mode="r", *args, **options):
        if mode == "rb" and path.suffix in (".txt", ".JPEG"):
            opened.append(path)
        return open_path(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", record)
    return opened


@pytest.mark.parametrize(("make", "files"), [(lambda: TextFile("a.txt"), 1), (images, 9)])
def test_racing_and_later_runs_hash_large_data_once(tree, reads, make, files):
    with ThreadPoolExecutor(4) as pool:
        hashes = {*pool.map(lambda _: make().content_hash(), range(4))}
    assert hashes == {state_of(make())["content_hash"]}
    assert len(reads) == files
    assert any(Path("xdg/gaugelab").iterdir())


def test_small_data_is_not_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    Path("a.txt").write_bytes(TEXT)
    assert TextFile("a.txt").content_hash()
    assert not Path("xdg").exists()


@pytest.mark.parametrize("target", ["a.txt", "new.txt"])
def test_an_edit_that_keeps_the_size_and_time_is_seen(reads, target):
    before, stat = TextFile("a.txt").content_hash(), Path("a.txt").stat()
    Path(target).write_bytes(TEXT.replace(b"text", b"test"))
    os.utime(target, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    Path(target).replace("a.txt")
    assert TextFile("a.txt").content_hash() != before


def test_swapped_folders_are_seen_although_no_file_was_touched(tree, reads):
    before = images().content_hash()
    swap(*tree[:2])
    assert images().content_hash() != before


def test_a_file_is_not_hashed_within_the_tick_of_its_last_edit(reads, monkeypatch):
    monkeypatch.setattr(datamodules.digests, "CLOCK_TICK", 0.3)
    path = Path("fresh")
    path.write_text("new")
    began = datamodules.digests.remembered("time", lambda: [path], lambda: str(time.time()))
    assert float(began) - path.stat().st_mtime > 0.299


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(np.random.default_rng(0).bytes(99)),
        lambda entry: entry.write_text(entry.read_text().replace('["', '["0')),
        lambda entry: entry.unlink() or entry.mkdir(),
        lambda entry: shutil.rmtree("xdg") or Path("xdg").touch(),
    ],
    ids=["emptied", "noise", "another digest", "unreadable", "unwritable"],
)
def test_a_broken_store_of_digests_only_costs_time(reads, damage):
    before = TextFile("a.txt").content_hash()
    damage(next(path for path in Path("xdg/gaugelab/digests").iterdir() if not path.suffix))
    assert TextFile("a.txt").content_hash() == before
    assert len(reads) == 2
