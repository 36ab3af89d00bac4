from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import fit

from gaugelab.cli import load_run
from gaugelab.datamodules import DataError, TextFile


def counting(length=1000, **options):
    """A file whose token at place n is n."""
    np.arange(length, dtype="<u2").tofile("ids.bin")
    data = TextFile("ids.bin", **{"vocab_size": 1000, "context": 8} | options)
    data.setup("fit")
    return data


def test_training_stays_within_its_cap_and_validation_within_the_end():
    data = counting(max_train_tokens=100, val_windows=5)
    inputs, targets = (
        torch.cat(parts) for parts in zip(*islice(data.train_dataloader(), 100), strict=True)
    )
    assert torch.equal(inputs + 1, targets)
    assert (inputs.min(), targets.max(), len(inputs[:, 0].unique())) == (0, 99, 92)
    held_out, _, trained, _ = data.split("val")
    assert held_out[:, 0].tolist() == [900, 916, 932, 956, 972]
    assert trained.max() < 100
    assert counting().split("val")[0].flatten().tolist() == list(range(900, 996))


def test_any_file_is_bytes():
    Path("any").write_bytes(bytes(range(255, -1, -1)) * 2)
    data = TextFile("any", context=4)
    data.setup("fit")
    assert data.split("train")[0][0].tolist() == [255, 254, 253, 252]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_text_is_the_same_however_it_was_saved(encoding, newline):
    Path("a b.TXT").write_text("déjà vu\n" * 50, encoding, newline=newline)
    data = TextFile("a b.TXT", context=10)
    data.setup("fit")
    assert {bytes(window.tolist()) for window in data.split("train")[0]} == {"déjà vu\n".encode()}


def test_bad_files_are_named():
    with pytest.raises(DataError, match="5 held-out tokens, too few for a context of 8"):
        counting(50)
    with pytest.raises(DataError, match="vocab_size is 500"):
        counting(vocab_size=500).split("val")
    Path("odd.bin").write_bytes(b"abc")
    with pytest.raises(DataError, match=r"odd\.bin as uint16"):
        TextFile("odd.bin", 100).setup("fit")


@pytest.mark.parametrize(
    ("contents", "message"), [(b"", "the file is empty"), (b"\xef\xbb\xbf", "0 training tokens")]
)
def test_an_empty_text_is_named(contents, message):
    Path("a.txt").write_bytes(contents)
    with pytest.raises(DataError, match=f"a.txt.*{message}"):
        TextFile("a.txt").setup("fit")


def test_the_gap_is_between_losses_measured_alike():
    found = fit("lm-quick", "--fisher=null")
    run = load_run("run")
    inputs, targets, *trained = run.data.split("val")
    losses = [
        torch.nn.functional.cross_entropy(run.model(x).mT, y).item()
        for x, y in ((inputs, targets), trained)
    ]
    assert [found["val/loss"], found["val/gap"]] == pytest.approx(
        [losses[0], losses[0] - losses[1]], abs=1e-5
    )


def test_a_run_refuses_another_text():
    fit("lm-quick", "--fisher=null")
    Path("other.txt").write_text("something else entirely " * 50)
    with pytest.raises(SystemExit, match="not the data that the run was trained on"):
        fit("lm-quick", "--fisher=null", "--data.path=other.txt", steps=9)
