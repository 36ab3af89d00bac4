"""The test split is never validation data, and holding one out leaves training as it was."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gaugelab.datamodules import (
    DataError,
    ImageFolders,
    ModularTable,
    OrdinalPairs,
    StreamDataModule,
    TensorDataModule,
    TextFile,
)


def write_images(split, counts, first):
    """Plain images, each of a grey of its own from `first` up."""
    greys = iter(range(first, 256))
    for name, count in zip("abc", counts, strict=False):
        Path("images", split, name).mkdir(parents=True)
        for grey in islice(greys, count):
            Image.new("L", (4, 4), grey).save(f"images/{split}/{name}/{grey}.png")


@pytest.fixture(autouse=True)
def _files(_seed_and_scratch_folder):
    np.arange(1000, dtype="<u2").tofile("ids.bin")
    write_images("train", (3, 3, 3), 0)
    write_images("val", (4, 8, 12), 50)


TASKS = {
    "table": lambda **options: ModularTable(11, "add", batch_size=8, **options),
    "ordinal": lambda **options: OrdinalPairs(11, batch_size=8, **options),
    "text": lambda **options: TextFile("ids.bin", 1000, 4, 8, val_fraction=0.2, **options),
    "images": lambda **options: ImageFolders("images", "all", 4, 4, **options),
}


def task(name, **options):
    data = TASKS[name](**options)
    data.setup("fit")
    return data


def samples(batches):
    """Each sample's inputs, as a tuple of numbers."""
    return [tuple(row.flatten().tolist()) for batch in batches for row in batch[0]]


@pytest.mark.parametrize("name", TASKS)
def test_without_a_test_split_testing_is_refused_and_prediction_takes_validation(name):
    data = task(name)
    assert data.size("test") == 0
    for ask in (data.test_dataloader, lambda: data.split("test")):
        with pytest.raises(DataError, match=r"no test split.*test_fraction.*gaugelab validate"):
            ask()
    assert samples(data.predict_dataloader()) == samples(data.val_dataloader())


@pytest.mark.parametrize("name", TASKS)
def test_the_test_split_is_taken_from_the_held_out_data_alone(name):
    plain, data = task(name), task(name, test_fraction=0.25)
    torch.testing.assert_close(*(list(islice(d.train_dataloader(), 9)) for d in (plain, data)))
    held_out = samples(plain.val_dataloader())
    val, test = samples(data.val_dataloader()), samples(data.test_dataloader())
    assert len(test) == pytest.approx(len(held_out) / 4, abs=1.5)
    assert not {*val} & {*test}
    if name != "text":
        assert sorted(val + test) == sorted(held_out)
    assert samples(data.predict_dataloader()) == test
    assert data.content_hash() != plain.content_hash()


def test_no_token_is_in_two_splits():
    data = task("text", test_fraction=0.25)
    tokens = [torch.cat(data.split(split)[:2]).unique() for split in ("train", "val", "test")]
    assert [(part.min(), part.max()) for part in tokens] == [(0, 796), (800, 948), (950, 998)]


def test_an_ordinal_pair_stays_with_its_reverse_and_interior_pairs_are_shared():
    data = task("ordinal", test_fraction=0.25)
    pairs, _, interior = data.split("test")
    assert sorted(pairs.tolist()) == sorted(pairs.flip(1).tolist())
    assert interior.sum() == 14  # a quarter of the 8 * 7 distant pairs among nine inner items


@pytest.mark.parametrize("name", ["table", "ordinal", "images"])
def test_the_split_seed_alone_decides_the_test_split(name):
    def tested(seed, split_seed):
        torch.manual_seed(seed)
        return samples(task(name, test_fraction=0.25, split_seed=split_seed).test_dataloader())

    assert tested(0, 0) == tested(1, 0) != tested(0, 1)


def test_each_class_gives_its_share_of_images():
    assert task("images", test_fraction=0.25).split("test")[1].bincount().tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("fraction", [-0.1, 1, float("nan")])
def test_a_fraction_out_of_range_is_refused(name, fraction):
    with pytest.raises(DataError, match="test_fraction is a share"):
        task(name, test_fraction=fraction)


@pytest.mark.parametrize("name", ["table", "ordinal", "text"])
@pytest.mark.parametrize("fraction", [1e-4, 0.9999])
def test_a_fraction_that_empties_a_split_is_refused(name, fraction):
    with pytest.raises(DataError, match=r"leaves a split empty|too few"):
        task(name, test_fraction=fraction)


@pytest.mark.parametrize("cache_dir", [None, "cache"])
def test_a_labelled_test_folder_is_the_test_split(cache_dir):
    write_images("test", (1, 1, 2), 200)
    data = task("images", cache_dir=cache_dir)
    ((images, labels),) = data.test_dataloader()
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([200, 201, 202, 203], [0, 1, 2, 2])
    with pytest.warns(UserWarning, match="test is left out, since test_fraction is set"):
        assert task("images", test_fraction=0.25).size("test") == 6


UNUSABLE = {
    "a folder for each class": lambda: Path("images/test").symlink_to("train/a"),
    "lacks 1 of the 3 classes": lambda: write_images("test", (1, 1), 200),
    "same images as images/val": lambda: Path("images/test").symlink_to("val"),
    "same images as images/train": lambda: Path("images/test").symlink_to("train"),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_test_folder_stops_only_testing(cause):
    UNUSABLE[cause]()
    data = task("images")
    next(iter(data.train_dataloader()))
    with pytest.raises(DataError, match=cause):
        data.test_dataloader()
    with pytest.warns(UserWarning, match=cause):
        assert samples(data.predict_dataloader()) == samples(data.val_dataloader())


def test_a_users_tensors_have_a_test_split_only_if_they_name_one():
    data = TensorDataModule(None)
    data.tensors = {"train": (torch.arange(4),), "val": (torch.arange(4, 90),)}
    assert data.size("test") == 0
    with pytest.raises(DataError, match='a "test" entry'):
        data.test_dataloader()
    data.tensors["test"] = (torch.cat([torch.arange(4, 89), torch.tensor([99])]),)
    assert samples(data.test_dataloader())[-1] == (99,)


def test_a_users_stream_cannot_serve_validation_data_as_its_test_split():
    class TwoWays(StreamDataModule):
        def size(self, split):
            return 50

        def batch(self, split, indices):
            return (indices if split == "train" else indices + 50,)

    with pytest.raises(DataError, match="test split of TwoWays is its validation split"):
        TwoWays(None).test_dataloader()


@pytest.mark.parametrize(("batch_size", "batches"), [(8, 4.5), (None, 1), (100, 1)])
def test_batches_per_epoch(batch_size, batches):
    assert ModularTable(11, "add", batch_size=batch_size).batches_per_epoch() == batches  # 36 pairs
