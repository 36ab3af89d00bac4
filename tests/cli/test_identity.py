"""A run is its checkpoint's settings and its data's content, whoever asks and from wherever."""

import errno
import json
import os
import resource
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from runs import files, finish, fit, refusal, small, start, summary

from gaugelab.cli import RunError, load_run
from gaugelab.cli.main import main
from gaugelab.datamodules import DataError, ModularTable
from gaugelab.lightning_modules import Grokking, ModelError
from gaugelab.lightning_modules.networks import TransformerConfig

OFF = ["--fisher=null", "--drift=null"]


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_an_edited_config_is_held_against_the_checkpoint():
    fit("ordinal", *OFF)
    edit("run/config.yaml", "max_steps: 6", "max_steps: 9")
    edit("run/config.yaml", "lr: 0.003", "lr: 0.5")
    before = files("run")
    for command in ("fit", "validate"):
        assert "lr was 0.003, and is now 0.5" in refusal([command, "--run_dir=run"])
    with pytest.raises(RunError, match=r"lr was 0\.003"):
        load_run("run")
    assert files("run") == before
    main(["report", "run"])
    assert ">0.003<" in Path("run/report.html").read_text("utf-8")

    edit("run/config.yaml", "lr: 0.5", "lr: 0.003")
    assert load_run("run").config["trainer"]["max_steps"] == 6
    main(["fit", "--run_dir=run"])
    Path("run/config.yaml").unlink()
    assert load_run("run").step == 9


def swap_two_classes():
    first, second, *_ = sorted(Path("images/train").iterdir())
    first.rename("spare"), second.rename(first), Path("spare").rename(second)


def list_another_class():
    edit("list.txt", *(path.name for path in sorted(Path("images/train").iterdir())[1:3]))


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ("lm-quick", partial(edit, "text.txt", "59 times", "59 plus ")),
        ("vit-quick", swap_two_classes),
        ("vit-quick", list_another_class),
    ],
    ids=["a word", "two class folders", "the class list"],
)
def test_everything_that_opens_a_run_refuses_other_data(config, change):
    small(config)
    options = OFF
    if config == "vit-quick":
        names = sorted(path.name for path in Path("images/train").iterdir())
        Path("list.txt").write_text("\n".join(names[:2]))
        options = [*OFF, "--data.classes=list.txt"]
    fit(config, *options, steps=2)
    before = files("run")
    change()
    for command in ("fit", "fit --trainer.max_steps=9", "validate", "predict"):
        assert "not the data" in refusal([*command.split(), "--run_dir=run"])
    with pytest.raises(DataError, match="not the data"):
        _ = load_run("run").data
    assert files("run") == before


def test_moved_data_is_the_same_data():
    fit("lm-quick", *OFF, steps=2)
    Path("text.txt").rename("moved.txt")
    main(["fit", "--run_dir=run", "--data.path=moved.txt", "--trainer.max_steps=3"])
    assert summary("run")["step"] == 3


class Unhashed(LightningDataModule):
    """Another library's data, with epochs of three batches."""

    features, outputs = 2, 1

    def __init__(self, path: str = "a"):
        super().__init__()

    def train_dataloader(self):
        x = torch.linspace(-1, 1, 24).view(3, 4, 2)
        return torch.utils.data.DataLoader(
            [*zip(x, x[..., :1].abs(), strict=True)], batch_size=None
        )

    val_dataloader = train_dataloader


def test_data_without_a_hash_may_not_move():
    common = ["fit", "-c", "synthetic-relu", "--data=test_identity.Unhashed", "--run_dir=run", *OFF]
    main([*common, "--trainer.max_steps=3"])
    assert "data.path was a" in refusal([*common, "--trainer.max_steps=6", "--data.path=b"])


@pytest.mark.parametrize("config", ["lm-quick", "vit-quick"])
def test_a_run_opens_from_another_directory_and_without_its_data(config, tmp_path_factory):
    found, run = fit(config, *OFF, steps=2), Path("run").resolve()
    expected = load_run(run).data.split("val")[0]
    with chdir(tmp_path_factory.mktemp("elsewhere")):
        assert torch.equal(load_run(run).data.split("val")[0], expected)
        main(["validate", f"--run_dir={run}"])
        assert json.loads((run / "validate.json").read_text())["val/loss"] == found["val/loss"]

    name, option = ("text.txt", "path") if config == "lm-quick" else ("images", "root")
    Path(name).rename(f"moved-{name}")
    loaded = load_run(run)
    assert loaded.model(expected).isfinite().all()
    with pytest.raises(DataError, match="has moved, say where"):
        _ = loaded.data
    moved = load_run(run, None, f"--data.{option}=moved-{name}")
    assert torch.equal(moved.data.split("val")[0], expected)


def test_a_snapshot_knows_its_run_before_there_is_a_checkpoint():
    fit("lm-quick", *OFF, steps=2)
    shutil.rmtree("run/checkpoints")
    edit("text.txt", "times", "TIMES")
    run = load_run("run", 0)
    with pytest.raises(DataError, match="not the data"):
        _ = run.data


def test_a_run_is_finished_only_once_its_last_checkpoint_is_on_disk(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        assert "No space" in refusal(small("ordinal", *OFF, "--snapshots=null", "--run_dir=run"))
    assert not Path("run/summary.json").exists()
    expected = fit("ordinal", *OFF, "--snapshots=null")
    assert expected["finished"]

    Path("run/summary.json").unlink()  # as by a kill between the checkpoint and the summary
    assert fit("ordinal", *OFF, "--snapshots=null") == expected


@pytest.mark.slow
def test_a_full_disk_under_the_event_writer_is_one_message():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    options = small("ordinal", *OFF, "--snapshots=null", "--ordinal=null", steps=400)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    _, errors = finish(start(*options, preexec_fn=limit), code=1)
    assert "File too large" in errors
    assert errors.count("\n") == 1


@pytest.mark.parametrize("name", ["summary.json", "figures/curves.png", "notes.txt"])
def test_a_folder_of_the_users_is_not_written_into(name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("precious")
    before = files("run")
    assert "is not empty" in refusal(small("ordinal", "--run_dir=run"))
    assert files("run") == before


def test_a_folder_that_holds_only_a_log_is_free_and_a_refusal_leaves_it_as_it_was():
    Path("run").mkdir()
    Path("run/slurm-7.out").write_text("starting")
    before = files("run")
    assert "lr must be" in refusal(small("ordinal", "--run_dir=run", "--model.optimizer.lr=-1"))
    assert files("run") == before
    assert fit("ordinal", *OFF)["finished"]


def test_a_run_without_its_checkpoints_is_not_started_again():
    fit("ordinal", *OFF)
    shutil.rmtree("run/checkpoints")
    before = files("run")
    assert "last.ckpt is gone" in refusal(small("ordinal", *OFF, "--run_dir=run"))
    assert files("run") == before
    main(["report", "run"])


def test_another_runs_checkpoint_is_not_scored_into_a_folder():
    fit("ordinal", *OFF)
    fit("ordinal", *OFF, "--seed_everything=1", run_dir="other")
    command = ["validate", "--run_dir=run", "--ckpt_path=other/checkpoints/last.ckpt"]
    assert "seed_everything was 0" in refusal(command)


def make_sgd(groups):
    return torch.optim.SGD(groups, lr=0.1)


@pytest.mark.parametrize(
    "optimizer", [make_sgd, lambda groups: make_sgd(groups), partial(torch.optim.SGD, lr=0.1)]
)
def test_a_reloaded_module_never_has_another_optimizer(optimizer):
    def train(module):
        trainer = Trainer(max_steps=1, logger=False, limit_val_batches=0, accelerator="cpu")
        trainer.fit(module, datamodule=ModularTable(13))
        return trainer

    module = Grokking(14, 3, 13, TransformerConfig(width=8), optimizer=optimizer)
    train(module).save_checkpoint("saved.ckpt")
    again = Grokking.load_from_checkpoint("saved.ckpt", weights_only=True)
    assert torch.equal(again.network.head.weight, module.network.head.weight)
    if not isinstance(optimizer, partial):
        with pytest.raises(ModelError, match="Pass it again"):
            train(again)
        again = Grokking.load_from_checkpoint("saved.ckpt", weights_only=True, optimizer=optimizer)
    assert type(train(again).optimizers[0]) is torch.optim.SGD
