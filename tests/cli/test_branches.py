"""Branches, and runs that start from given weights."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from marks import quick_only
from runs import files, finish, fit, refusal, small, start, summary, weights
from safetensors.torch import save_file

from gaugelab.callbacks import figures
from gaugelab.cli import load_run
from gaugelab.cli.main import main

PLAIN = ["--fisher=null", "--spectrum=null", "--model.schedule.warmup_steps=2"]
PLATEAU = [
    "--model.schedule=lightning.pytorch.cli.ReduceLROnPlateau",
    *(f"--model.schedule.{x}" for x in ("monitor=val/loss", "patience=0", "threshold=0.5")),
]
AVERAGE = ["--trainer.callbacks+=EMAWeightAveraging", "--trainer.callbacks.decay=0.5"]
KEEP = [
    "--trainer.callbacks+=ModelCheckpoint",
    "--trainer.callbacks.every_n_train_steps=3",
    "--trainer.callbacks.save_top_k=-1",
]


def parent(*options, run_dir="parent", steps=10):
    return fit("clock-long", *PLAIN, *options, run_dir=run_dir, steps=steps)


def branching(step, *options, source="parent", run_dir="branch"):
    at = [] if step is None else [f"--branch_step={step}"]
    return ["fit", f"--branch_from={source}", *at, f"--run_dir={run_dir}", *options]


def assert_same(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def optimizer_state(run_dir):
    return torch.load(Path(run_dir, "checkpoints/last.ckpt"))["optimizer_states"][0]


@pytest.mark.parametrize("step", quick_only([3], [0, 1, 3, 9, 10]))
def test_with_nothing_changed_it_is_its_parent(step):
    parent("--seed_everything=5")
    before = files("parent")
    main(branching(step))
    assert_same("branch", "parent")
    assert files("parent") == before
    ours, theirs = load_run("branch"), load_run("parent")
    assert (ours.curves, ours.steps) == (theirs.curves, theirs.steps)
    assert (ours.summary["parent"], ours.summary["branch_step"]) == (
        str(Path("parent").resolve()),
        step,
    )
    assert not Path("branch/.replay").exists()
    shutil.rmtree("parent")  # the branch stands alone
    assert load_run("branch", step=0).step == 0
    main(branching(step, "--trainer.max_steps=11"))
    assert (summary("branch")["step"], summary("branch")["branch_step"]) == (11, step)


@pytest.mark.parametrize(
    "options",
    [
        PLATEAU,
        pytest.param([*PLATEAU, *KEEP], marks=pytest.mark.slow),
        AVERAGE,
        pytest.param(
            ["--trainer.accumulate_grad_batches=2", "--model.optimizer=DDCKronMuon"],
            marks=pytest.mark.slow,
        ),
        ["--trainer.callbacks+=gaugelab.callbacks.Scramble", "--model.optimizer=torch.optim.AdamW"],
        ["--trainer.callbacks+=LearningRateFinder", "--trainer.callbacks.num_training_steps=14"],
    ],
    ids=["plateau", "kept", "average", "accumulated", "scrambled", "finder"],
)
@pytest.mark.parametrize("step", quick_only([6], [0, 6]))
def test_it_is_its_parent_under_options_that_have_a_state(options, step):
    parent(*options)
    main(branching(step))
    assert_same("branch", "parent")
    main(branching(step, "--model.decay_vectors=true", run_dir="idle"))  # the model has no vectors
    torch.testing.assert_close(weights("idle"), weights("parent"), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 4])
def test_on_two_ranks_it_is_its_parent(step):
    ranks = ["--trainer.devices=2", "--trainer.strategy=ddp", "--model.optimizer=DDCMuon"]
    finish(start(*small("clock", *PLAIN, *ranks, "--run_dir=parent", steps=8)))
    out, errors = finish(start("fit", "--branch_from=parent", f"--branch_step={step}"))
    assert ("2 x cpu" in out, errors) == (True, "")
    assert_same("runs/branch/001", "parent")


def test_it_stops_early_where_its_parent_did():
    stopping = ["+=EarlyStopping", ".monitor=val/loss", ".patience=1", ".min_delta=9"]
    assert parent(*(f"--trainer.callbacks{x}" for x in stopping), steps=20)["step"] == 6
    for step in (4, 6):
        main(branching(step, run_dir=f"at-{step}"))
        assert_same(f"at-{step}", "parent")


def test_the_replay_uses_the_parents_threads():
    threads = torch.get_num_threads()
    Path("watch.py").write_text(
        "import torch, lightning\n"
        "seen = []\n"
        "class Threads(lightning.Callback):\n"
        "    def on_train_batch_end(self, *args): seen.append(torch.get_num_threads())"
    )
    torch.set_num_threads(threads + 1)
    try:
        parent("--trainer.callbacks+=watch.Threads", steps=3)
    finally:
        torch.set_num_threads(threads)
    main(branching(2))
    assert sys.modules.pop("watch").seen[3:] == [threads + 1, threads + 1, threads]


def test_it_replays_only_from_the_nearest_kept_state(capsys):
    parent(*KEEP)
    before = files("parent")
    for step, replayed in ((2, "steps 0 to 2"), (6, None), (8, "steps 6 to 8")):
        capsys.readouterr()
        main(branching(step, run_dir=f"at-{step}"))
        lines = [x.split(None, 1) for x in capsys.readouterr().out.splitlines()]
        assert [text for label, text in lines if label == "replay"] == [*filter(None, [replayed])]
        assert_same(f"at-{step}", "parent")
    assert files("parent") == before


def test_changed_settings_take_effect_as_in_a_loop_by_hand():
    common = ["--model.optimizer=torch.optim.AdamW", "--data.batch_size=null"]
    parent(*common)
    changes = ["weight_decay=0", "lr=0.02", "betas=[0.5,0.9]"]
    main(branching(4, *(f"--model.optimizer.{x}" for x in changes), "--trainer.max_steps=8"))

    run = load_run("parent", step=0)
    optimizer = torch.optim.AdamW(run.model.parameters(), 0, (0.9, 0.98), weight_decay=2)
    rates = [5e-3 / 2, 5e-3, 5e-3, 5e-3, 0.02, 0.02 * 3 / 4, 0.02 * 2 / 4, 0.02 / 4]
    for step, rate in enumerate(rates):
        changed = {"weight_decay": 0, "betas": (0.5, 0.9)} if step >= 4 else {}
        optimizer.param_groups[0] |= {"lr": rate} | changed
        optimizer.zero_grad()
        run.model.score(run.data.split("train"))["loss"].mean().backward()
        optimizer.step()
    torch.testing.assert_close(weights("branch"), run.model.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("before", "after", "steps_in_state"),
    [
        ([], ["--model.gauges=[]"], 10),
        (["--model.optimizer=torch.optim.AdamW"], ["--model.optimizer=DDCAdam"], 10),
        ([], ["--model.optimizer=torch.optim.AdamW"], 6),
        ([], ["--model.schedule=null"], 10),
        (
            ["--model.optimizer=DDCMuon"],
            ["--model.optimizer.momentum=0.5", "--model.optimizer.adam_lr_factor=0.3"],
            10,
        ),
    ],
)
def test_the_optimizer_is_that_of_a_run_that_always_had_the_settings(
    before, after, steps_in_state, capsys
):
    parent(*before)
    parent(*before, *after, run_dir="always")
    main(branching(4, *after))
    found, expected = optimizer_state("branch"), optimizer_state("always")
    for group, wanted in zip(found["param_groups"], expected["param_groups"], strict=True):
        assert {name: group[name] for name in wanted} == wanted
    assert {int(state["step"]) for state in found["state"].values()} == {steps_in_state}
    assert ("starts afresh" in capsys.readouterr().out) == (steps_in_state < 10)


def test_drift_goes_on_from_step_0_unless_the_gauges_are_others():
    parent("--model.optimizer=torch.optim.AdamW")
    main(branching(9, "--model.optimizer.lr=0"))
    assert summary("branch")["gauge/rescale/drift"] > 1e-3
    main(branching(9, "--model.optimizer.lr=0", "--model.transformer.activation=gelu", run_dir="g"))
    assert summary("g")["gauge/logit_shift/drift"] == 0


def test_dropping_the_average_goes_on_from_the_trained_weights():
    parent(*AVERAGE)
    parent(run_dir="plain")
    main(branching(5, "--trainer.callbacks=null"))
    assert_same("branch", "plain")


def test_another_seed_gives_another_order_after_the_branch_only():
    parent()
    main(branching(5, "--seed_everything=1"))
    ours, theirs = (load_run(name).curves["train/loss"] for name in ("branch", "parent"))
    assert [step for step in ours if ours[step] != theirs[step]] == [6, 7, 8, 9, 10]
    main(branching(0, "--seed_everything=1", run_dir="at-0"))
    starts = [load_run(name, step=0).model.state_dict() for name in ("at-0", "parent")]
    torch.testing.assert_close(*starts, rtol=0, atol=0)
    main(branching(4, source="at-0", run_dir="again"))
    assert_same("again", "at-0")


def test_a_run_that_was_made_longer_and_a_branch_of_a_branch(capsys):
    parent(steps=5)
    shutil.copytree("parent", "short")
    main(["fit", "--run_dir=parent", "--trainer.max_steps=12"])
    main(branching(2, run_dir="early"))
    assert "its settings changed at step 5" in capsys.readouterr().out
    assert_same("early", "short")
    main(branching(7, "--model.optimizer.lr=0.02", "--data.batch_size=9"))
    shutil.rmtree("parent")
    main(branching(9, source="branch", run_dir="twig"))
    assert_same("twig", "branch")


def test_from_another_directory_with_moved_data_and_not_with_edited_data(monkeypatch):
    fit("lm-quick", "--fisher=null", run_dir="parent")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    main(branching(2, source="../parent"))
    assert_same("branch", "../parent")
    Path("../text.txt").rename("moved.txt")
    main(branching(2, "--data.path=moved.txt", source="../parent", run_dir="moved"))
    assert_same("moved", "../parent")
    Path("../text.txt").write_text(Path("moved.txt").read_text().replace("7", "8"))
    assert "not the data" in refusal(branching(2, source="../parent", run_dir="edited"))


def test_a_replay_that_departs_from_the_parent_is_refused():
    parent(run_dir="source", steps=2)
    parent("--weights_from=source")
    main(branching(4))
    assert_same("branch", "parent")
    main(["fit", "--run_dir=source", "--trainer.max_steps=40"])
    assert "from those that it logged" in refusal(branching(4, run_dir="late"))
    assert not Path("late").exists()


def test_mistakes_are_named_and_nothing_is_written():
    parent()
    save_file({"embedding.weight": torch.zeros(2, 2)}, "other.safetensors")
    Path("broken.safetensors").write_text("no")
    before = files(".")
    for args, cause in [
        (branching(11), "parent has steps 0 to 10"),
        (branching(-1), "parent has steps 0 to 10"),
        (branching("half"), "whole number"),
        (branching(1, source="nowhere"), "not a run with a checkpoint"),
        (branching(None, "--model.optimizer.lr=1"), "Raise --trainer.max_steps"),
        (branching(5, "--trainer.max_steps=4"), "start at step 5 and end at 4"),
        (branching(5, "--model.transformer.width=8"), "[14, 16] there and [14, 8] here"),
        (branching(5, "--trainer.accumulate_grad_batches=2"), "Change data.batch_size"),
        (branching(5, "--weights_from=parent"), "not both"),
        (branching(5, run_dir="parent"), "branch_from was None"),
        (small("clock", "--branch_step=5"), "needs --branch_from"),
        (small("clock", "--weights_from=nowhere"), "no weights at nowhere"),
        (small("clock", "--weights_from=other.safetensors"), "[2, 2] there and [14, 16] here"),
        (small("clock", "--weights_from=broken.safetensors"), "not a safetensors file"),
        (small("clock", "--weights_from=parent", "--model.transformer.depth=2"), "lack network.bl"),
    ]:
        assert cause in refusal(args)
        assert files(".") == before


def test_weights_from_a_run_a_snapshot_or_a_file_start_at_step_0():
    parent()
    middle = load_run("parent", step=4).model
    save_file(middle.network.state_dict(), "network.safetensors")
    for index, (source, expected) in enumerate(
        [
            ("parent", weights("parent")),
            ("parent/snapshots/step-0000004.pt", middle.state_dict()),
            ("network.safetensors", middle.state_dict()),
        ]
    ):
        found = parent(
            f"--weights_from={source}", "--seed_everything=1", run_dir=str(index), steps=2
        )
        assert (found["step"], found["weights_from"]) == (2, str(Path(source).resolve()))
        begun = load_run(str(index), step=0).model.state_dict()
        torch.testing.assert_close(begun, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_sweep_branches_each_seed_and_its_report_draws_the_parents(monkeypatch):
    for seed in (3, 4):
        parent(f"--seed_everything={seed}", run_dir=f"base/seed={seed}")
    Path("sweep.yaml").write_text(
        "seeds: [3, 4]\n"
        "options: {branch_from: 'base/seed={seed}', branch_step: 5}\n"
        "grid: {model.optimizer.weight_decay: [2.0, 0.0]}"
    )
    finish(start("sweep", "sweep.yaml", "--out=out", "--jobs=1"))
    for seed in (3, 4):
        assert_same(f"out/weight_decay=2.0,seed={seed}", f"base/seed={seed}")
    assert sum("replay" in log.read_text() for log in Path("out/logs").iterdir()) == 2
    assert not Path("out/.replays").exists()

    drawn, draw = {}, figures.spread_over_seeds
    monkeypatch.setattr(
        figures, "spread_over_seeds", lambda *args: drawn.setdefault(args[1], draw(*args))
    )
    for last in (10, 5):
        main(["report", "out"])
        assert "Branched at step 5 from" in Path("out/report.html").read_text("utf-8")
        figure = drawn.pop("train/loss")
        names = [text.get_text() for text in figure.legends[0].get_texts()]
        assert names == ["weight_decay=2.0", "weight_decay=0.0", "parent"]
        whole, shared = figure.axes[0].lines[-2:]
        assert (whole.get_xdata()[-1], list(shared.get_xdata())) == (last, [1, 2, 3, 4, 5])
        shutil.rmtree("base", ignore_errors=True)


@pytest.mark.slow
def test_a_sweep_without_seeds_keeps_the_parents():
    parent("--seed_everything=7")
    Path("sweep.yaml").write_text("grid: {branch_step: [2, 20]}")
    assert "steps 0 to 10" in refusal(["sweep", "sweep.yaml", "--out=out", "--branch_from=parent"])
    assert not Path("out").exists()
    Path("sweep.yaml").write_text("grid: {branch_step: [2]}")
    finish(start("sweep", "sweep.yaml", "--out=out", "--branch_from=parent"))
    assert_same("out/branch_step=2,seed=7", "parent")
