"""Text through a tokenizer, into the cache."""

import io
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import TEXT, trained_tokenizer

from gaugelab.datamodules import DataError, TextFile, tokenizing
from gaugelab.datamodules.tokenizing import Tokenizer

WORDS = ["the", "thermal", "naïve", "猫", "🙂", "1234567", "end.", "\n\n", "  ", "\t", "<end>"]


def prose(seed, count):
    rng = random.Random(seed)
    return "".join(rng.choice(WORDS) + rng.choice(["", " ", " ", "\n"]) for _ in range(count))


def data(path="text.txt", **options):
    return TextFile(path, context=4, **{"tokenizer": "tokens", "cache_dir": "cache"} | options)


@pytest.mark.parametrize("kind", ["byte-level", "marked start"])
def test_chunks_give_the_ids_of_the_whole_text(kind, monkeypatch):
    whole = trained_tokenizer(kind, prose(0, 500), 300 if kind == "byte-level" else 50)
    whole.save_pretrained("tokens")
    tokenizer = Tokenizer("tokens")
    monkeypatch.setattr(tokenizing, "MARGIN", 60)
    for seed in range(40):
        monkeypatch.setattr(tokenizing, "CHUNK", 100 + seed)
        text = prose(seed, seed * 20 + 1)
        found = [token for ids in tokenizer.ids_of(io.StringIO(text)) for token in ids]
        assert found == whole(text, add_special_tokens=False).input_ids


def test_a_run_longer_than_the_margin_loses_no_character(monkeypatch):
    trained_tokenizer(text="a" * 8 + "\n", size=260).save_pretrained("tokens")
    tokenizer, text = Tokenizer("tokens"), "b " + "a" * 1000 + " c"
    monkeypatch.setattr(tokenizing, "MARGIN", 21)
    monkeypatch.setattr(tokenizing, "CHUNK", 101)
    found = [token for ids in tokenizer.ids_of(io.StringIO(text)) for token in ids]
    assert tokenizer.decode(found) == text
    assert len(found) < 200


def test_it_tokenises_once_and_again_only_for_another_text_tokenizer_or_a_damaged_cache(
    monkeypatch,
):
    trained_tokenizer().save_pretrained("tokens")
    trained_tokenizer(size=262).save_pretrained("others")
    Path("text.txt").write_text(TEXT)
    Path("windows.md").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("edited.txt").write_text(TEXT.replace("7", "8"))
    calls, ids_of = [], Tokenizer.ids_of
    monkeypatch.setattr(Tokenizer, "ids_of", lambda *args: calls.append(1) or ids_of(*args))

    expected = data().content_hash()
    assert data().content_hash() == data("windows.md").content_hash() == expected
    assert len(calls) == 1
    (cache,) = Path("cache").glob("*.ids")
    for damaged in (cache.read_bytes()[:-1], bytes(cache.stat().st_size), b""):
        cache.write_bytes(damaged)
        assert data().content_hash() == expected
    assert len(calls) == 4
    assert expected not in (
        data("edited.txt").content_hash(),
        data(tokenizer="others").content_hash(),
    )
    assert TEXT.startswith(data().decode(data().split("train")[0].flatten().tolist()))


def test_memory_does_not_grow_with_the_text(monkeypatch):
    trained_tokenizer().save_pretrained("tokens")
    monkeypatch.setattr(tokenizing, "CHUNK", 2048)
    monkeypatch.setattr(tokenizing, "_CHUNKS_AT_ONCE", 16)  # both texts are then many batches
    monkeypatch.setattr("gaugelab.datamodules.tokens._CHUNK", 2048)
    peaks = []
    for copies in (200, 900):
        Path("text.txt").write_text(TEXT * copies)
        module = data()
        tracemalloc.start()
        module.prepare_data()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 700 * len(TEXT) / 10


def test_a_vocabulary_past_65536():
    tokenizer = trained_tokenizer()
    tokenizer.add_tokens([f"<{n}>" for n in range(66_000)])
    tokenizer.save_pretrained("tokens")
    Path("text.txt").write_text("<65999>a" * 100)
    tokens = data().split("train")[0][0].tolist()
    assert tokens[0] == len(tokenizer) - 1 > 2**16
    np.arange(70_000, 70_100, dtype="<u4").tofile("ids.bin")
    found = TextFile("ids.bin", 70_100, context=4).split("train")[0]
    assert torch.equal(found[0], torch.arange(70_000, 70_004))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (TEXT.encode("utf-16"), "UTF-16"),
        ("café ".encode("cp1252") * 99, "not UTF-8"),
        (b"", "empty"),
    ],
)
def test_a_file_that_is_no_utf8_text_is_named_and_leaves_no_cache(contents, cause):
    trained_tokenizer().save_pretrained("tokens")
    Path("text.txt").write_bytes(contents)
    with pytest.raises(DataError, match=cause):
        data().prepare_data()
    assert not [path for path in Path("cache").glob("*") if path.suffix != ".lock"]
