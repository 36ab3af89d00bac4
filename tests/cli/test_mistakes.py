"""A user's mistake gets a short message that names its cause. A bug keeps its traceback."""

from pathlib import Path

import pytest
import torch
from runs import finish, fit, refusal, small, start

SHARDED = '{"class_path":"lightning.pytorch.strategies.ModelParallelStrategy"}'
MISTAKES = {
    "fit -c clock --data.modulus=1": "modulus must be from 2",
    "fit -c clock --data.modulus=1000003": "4096, not 1000003",
    "fit -c clock --data.modulus=abc": "modulus",
    "fit -c clock --data.train_fraction=1.5": "train_fraction",
    "fit -c clock --data.train_fraction=1e-9": "leaves a split empty",
    "fit -c clock --data.batch_size=0": "batch_size",
    "fit -c clock --data.operation=xor": "Unknown operation 'xor'",
    "fit -c clock --data.operation=div --data.modulus=12": "prime",
    "fit -c clock --data.modlus=97": "modlus",
    "fit -c clock --bogus=1": "--bogus",
    "fit -c clock --model.gauges=[spin]": "spin",
    "fit -c clock --model.transformer.heads=5": "5 heads",
    "fit -c clock --model.transformer.norm=batch": "batch",
    "fit -c clock --model.optimizer=Nope": "Nope",
    "fit -c clock --model.optimizer.lr=-1": "lr must be at least 0",
    "fit -c clock-paper --model.optimizer.lr=-1": "learning rate",
    "fit -c clock --fisher.top_k=0": "top_k",
    "fit -c clock --drift.every=0": "every",
    "fit -c clock --trainer.max_steps=-1": "max_steps",
    "fit -c clock --trainer.accelerator=abacus": "abacus",
    "fit -c clock --trainer.val_check_interval=0": "val_check_interval",
    "fit -c clock --trainer.log_every_n_steps=0": "log_every_n_steps",
    "fit -c clock --seed_everything=-1": "-1",
    "fit -c clock --trainer.gradient_clip_val=1 --trainer.gradient_clip_algorithm=value": "value",
    "fit -c clock --ordinal.every=5": "OrdinalGeometry cannot measure ModularTable",
    "fit -c clock --model.transformer.width=100000": "the limit is 1e10",
    "fit -c clock --run_dir=/dev/null/run": "Cannot write /dev/null/run",
    "fit -c clock --spectrum.frequencies=[57]": "no frequency 57",
    "fit -c clok": "Did you mean clock?",
    "fit": "Give a config",
    "train -c clock": "not a command",
    "validate -c clock": "--run_dir",
    "validate --run_dir=nowhere": "no checkpoint in nowhere",
    "fit -c pfe --data.modulus=97": "add 97 to primes",
    "fit -c pfe --data.modulus=81": "raise depth to 4",
    "fit -c ordinal --data.num_items=2": "num_items",
    "fit -c jepa-mlp --data.unseen=[1]": "share none",
    "fit -c lm-quick": "--data.path",
    "fit -c lm-quick --data.path=nothing.txt": "Cannot read nothing.txt",
    "fit -c vit-quick": "--data.root",
    "fit -c vit-imagenet100 --data.root=nowhere --model.name=test_vit": "not a folder",
    "fit -c vit-imagenet100 --model.name=nope": "timm has no model 'nope'",
    f"fit -c clock --trainer.strategy={SHARDED}": "shards parameters",
    "sweep nothing --out out": "neither a file",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_the_cause_is_named(command):
    assert MISTAKES[command] in refusal(command.split())
    assert not list(Path().glob("runs/*/*"))


def test_the_process_exits_with_one_line():
    out, errors = finish(start("fit", "-c", "clock", "--data.modulus=1"), code=1)
    assert (out, errors) == ("", "gaugelab: modulus must be from 2 to 4096, not 1.\n")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"data:\n  init_args:\n    modlus: 97\n", "modlus"),
        (b"trainr:\n  max_steps: 5\n", "trainr"),
        (b"data:\n\tinit_args: {}\n", "line 2"),
        ("seed_everything: 1".encode("utf-16"), "UTF-8"),
        (b"just words", "no settings"),
    ],
)
def test_a_bad_file_is_named(contents, cause):
    Path("mine.yaml").write_bytes(contents)
    message = refusal(["fit", "-c", "clock", "-c", "mine.yaml"])
    assert "mine.yaml" in message
    assert cause in message


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("data: {init_args: {train_fraction: }}", "data.train_fraction"),
        ("model: {init_args: {transformer: {depth: }}}", "model.transformer.depth"),
        ("model: {init_args: {optimizer: {init_args: {lr: }}}}", "model.optimizer.lr"),
        ("trainer: {max_steps: }", "trainer.max_steps"),
        ("seed_everything:\ncheckpoint_minutes: 5", "seed_everything"),
    ],
)
def test_a_key_left_blank_is_named(text, name):
    Path("mine.yaml").write_text(text)
    assert f"{name} needs a value" in refusal(["fit", "-c", "clock", "-c", "mine.yaml"])


def test_a_bug_keeps_its_traceback(monkeypatch):
    def broken(*_):
        raise ValueError("our own fault")

    monkeypatch.setattr("gaugelab.lightning_modules.Grokking.score", broken)
    with pytest.raises(ValueError, match="our own fault"):
        fit("clock")


def test_a_run_is_evaluated_only_on_its_own_data():
    fit("clock")
    message = refusal(["validate", "-c", "clock", "--ckpt_path=run/checkpoints/last.ckpt"])
    assert "data.modulus was 13, and is now 113" in message


def test_a_damaged_or_newer_checkpoint():
    fit("clock")
    path = Path("run/checkpoints/last.ckpt")
    checkpoint = torch.load(path)
    whole, weight = path.read_bytes(), checkpoint["state_dict"]["network.head.weight"]
    changed = whole.replace(weight.numpy().tobytes(), (2 * weight).numpy().tobytes())
    for damaged in (whole[:1000], changed):
        path.write_bytes(damaged)
        assert "damaged" in refusal(["validate", "--run_dir=run"])
    checkpoint["gaugelab"]["format"] += 1
    torch.save(checkpoint, path)
    assert "Upgrade" in refusal(["fit", "--run_dir=run"])


def test_someone_elses_folder_is_left_alone():
    Path("config.yaml").write_text("precious: true\n")
    assert "not a run folder" in refusal(small("clock", "--run_dir=."))
    assert Path("config.yaml").read_text() == "precious: true\n"


def test_a_failed_download_says_where_the_files_go(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", offline)
    assert "digits/MNIST/raw" in refusal(["prepare", "-c", "jepa-mlp", "--data.root=digits"])
