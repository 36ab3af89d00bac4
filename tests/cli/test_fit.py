"""The command, end to end, in one process."""

import json
import math
import os
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from marks import quick_only
from runs import (
    CONFIGS,
    assert_same_training,
    finish,
    fit,
    refusal,
    small,
    start,
    summary,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gaugelab.cli import RunError, load_run
from gaugelab.cli.main import main
from gaugelab.cli.runs.parser import Parser
from gaugelab.datamodules import ModularTable
from gaugelab.lightning_modules import ForcedRotation, Grokking
from gaugelab.lightning_modules.networks import TransformerConfig
from gaugelab.optim import DDCMuon, WarmupDecay

EVERYWHERE = {"train/loss", "val/loss", "weights/norm", "fisher/lambda_max", "fisher/trace"}
BY_FAMILY = {
    "clock": (
        "train/accuracy val/accuracy spectrum/gini_multiplicative spectrum/gini_additive "
        "spectrum/key_frequencies spectrum/tuned_fraction gauge/rotation/drift gauge/rescale/leak",
        "spectrum neurons singular_vectors",
    ),
    "clock-race": ("val/accuracy", ""),
    "grok": ("val/accuracy", ""),
    "grok-coefficient": ("llc/reading llc/error llc/localization", "learning_coefficient"),
    "synthetic": ("", ""),
    "lm": ("val/gap val/train_loss gauge/rope_rotation/drift", ""),
    "hf-lm": ("val/gap gauge/norm_scale/drift", ""),
    "timm-finetune": ("val/accuracy gauge/rotation/drift", ""),
    "lm-llama": ("val/gap", ""),
    "lm-race": ("val/gap", ""),
    "vit-race": ("val/accuracy", ""),
    "vit": (
        "val/accuracy val/top5_accuracy fisher/stable_rank/head fisher/readable_cells "
        "fisher/median_activation_min",
        "fisher_layers singular_orders",
    ),
    "ordinal": (
        "ordinal/pc1_variance ordinal/rank_correlation ordinal/distance_effect val/peak_accuracy "
        "val/interior_accuracy gauge/logit_shift/drift",
        "number_line distance_effect",
    ),
    "pfe": ("ablation/factor_drop ablation/other_drop ablation/other_drop_swap", "ablation"),
    "jepa": ("val/zero_shot_accuracy val/rollout_accuracy val/accuracy_by_step/+2", "prototypes"),
    "clock-power": ("spectrum/gini_multiplicative", "spectrum"),
    "jepa-supervised": ("val/zero_shot_accuracy", ""),
}
QUICK = ("clock", "hf-lm", "jepa-mlp", "lm-quick", "ordinal", "pfe", "synthetic-relu", "vit-quick")
OFF = ["--fisher=null", "--drift=null", "--spectrum=null"]


@pytest.mark.parametrize("config", quick_only(QUICK, CONFIGS))
@pytest.mark.figures
def test_every_shipped_config_fills_its_folder(config, capsys, recwarn):
    # On `lm`, the layers' eigenvalues take minutes; the test on two ranks has them at less width.
    found = fit(config, *["--fisher.layers=false"] * (config == "lm"), steps=4)
    family = BY_FAMILY.get(config) or BY_FAMILY[config.partition("-")[0]]
    tags, figures = (text.split() for text in family)
    assert all(math.isfinite(found[tag]) for tag in EVERYWHERE | {*tags})
    assert (found["step"], found["seed"], found["version/torch"]) == (
        4,
        0,
        torch.__version__.partition("+")[0],
    )
    for name in ["curves", *figures]:
        assert Path(f"run/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"run/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    images = EventAccumulator("run").Reload().Tags()["images"]
    assert {f"figures/{name}" for name in ["curves", *figures]} <= {*images}
    assert "tensorboard --logdir run" in capsys.readouterr().out
    assert not [str(warning.message) for warning in recwarn]

    run = load_run("run")
    assert list(run.curves["train/loss"]) == [1, 2, 3, 4]
    assert list(run.curves["val/loss"]) == [3, 4]  # the last weights are always evaluated
    assert {tag: curve[max(curve)] for tag, curve in run.curves.items()} == pytest.approx(
        {
            t: math.nan if v is None else v
            for t, v in found.items()
            if "/" in t and "version" not in t
        },
        nan_ok=True,
    )
    main(["validate", "--run_dir=run", "--trainer.accelerator=cpu"])
    again = json.loads(Path("run/validate.json").read_text())
    assert again["val/loss"] == found["val/loss"]
    assert again["fisher/lambda_max"] == pytest.approx(found["fisher/lambda_max"])
    if run.data.size("test"):
        main(["test", "--run_dir=run", "--fisher=null"])
        assert json.loads(Path("run/test.json").read_text())["test/loss"] != found["val/loss"]
    else:
        assert "has no test split" in refusal(["test", "--run_dir=run"])
    main(["predict", "--run_dir=run"])
    assert len(torch.load("run/predictions.pt")["predictions"]) == (
        run.data.size("test") or run.data.size("val")
    )


LEARNERS = {
    "clock": "DDCAdam",
    "ordinal": "DDCShampoo",
    "pfe": "DDCMuon",
    "jepa-mlp": "torch.optim.AdamW",
    "lm-quick": "DDCKronMuon",
}


@pytest.mark.parametrize(
    ("config", "optimizer"), quick_only(LEARNERS.items(), product(LEARNERS, LEARNERS.values()))
)
def test_every_family_learns_with_every_optimizer(config, optimizer, capsys):
    options = [f"--model.optimizer={optimizer}", "--model.schedule=null", "--fisher=null"]
    rate = 0.03 if optimizer == "DDCKronMuon" else 0.003
    options += [f"--model.optimizer.lr={rate}", "--trainer.val_check_interval=100"]
    options += [
        f"--{slot}=null" for slot in ("spectrum", "ordinal", "latent", "ablation", "snapshots")
    ]
    fit(config, *options, "--trainer.gradient_clip_val=5", steps=40)
    assert f"{optimizer.rpartition('.')[2]}(lr={rate}" in capsys.readouterr().out
    fit(config, *options, "--model.optimizer.lr=0", run_dir="idle", steps=40)
    # On the same batches, so that their order cannot pass for learning.
    trained, idle = (list(load_run(x).curves["train/loss"].values())[-10:] for x in ("run", "idle"))
    assert sum(trained) < 0.99 * sum(idle)


@pytest.mark.parametrize("config", CONFIGS)
def test_every_shipped_config_has_real_options(config):
    assert Parser("fit", small(config)[1:]).config["trainer.max_steps"] == 6


def test_a_healthy_run_prints_no_warnings_and_picks_its_own_folder():
    out, errors = finish(start(*small("clock")))
    assert errors == ""
    assert out.split()[:2] == ["run", "runs/clock/001"]
    assert "4 gauges" in out
    assert "Tip" not in out


def test_a_small_table_groks():
    options = ["--data.modulus=41", "--data.train_fraction=0.8", "--data.batch_size=256"]
    options += ["--model.optimizer.weight_decay=1"]
    options += ["--model.transformer.width=64", "--trainer.val_check_interval=50", "--fisher=null"]
    found = fit("clock-long", *options, "--trainer.log_every_n_steps=50", steps=600)
    accuracy = load_run("run").curves["val/accuracy"]
    for tag, level in (("grok/step", 0.99), ("grok/step_95", 0.95)):
        assert found[tag] == min(step for step, value in accuracy.items() if value >= level)
    assert found["spectrum/gini_multiplicative"] > 3 * found["spectrum/gini_additive"]
    assert found["gauge/rescale/drift"] < 1e-6


def test_an_overlay_keeps_the_callbacks_and_drops_another_optimizers_arguments():
    Path("mine.yaml").write_text(
        "model: {init_args: {optimizer: {class_path: torch.optim.SGD}}}\nfisher: {top_k: 3}\n"
        "trainer: {callbacks: [{class_path: LearningRateMonitor}]}\n"
    )
    assert {"fisher/lambda_3", "gauge/rescale/drift"} <= fit("clock", "-c", "mine.yaml").keys()
    model = load_run("run").config["model"]["init_args"]
    assert (model["loss_dtype"], model["optimizer"]["init_args"]["lr"]) == ("float64", 1e-2)
    assert "betas" not in model["optimizer"]["init_args"]
    assert torch.load("run/checkpoints/last.ckpt")["epoch"] <= 1  # of three passes over the data


def test_the_forced_rotation_is_no_symmetry_and_the_torus_is():
    config = TransformerConfig(width=16, heads=2, positions="rope", init_std=0.5)
    for kind, is_symmetry in ((Grokking, True), (ForcedRotation, False)):
        module = kind(8, 3, 7, config).double()
        tokens = module.example_input()
        before = module(tokens)
        for gauge in module.symmetries.only("rotation", "rope_rotation"):
            gauge.randomize_()
        assert len(module.symmetries.only("rotation", "rope_rotation")) == 2
        assert torch.allclose(module(tokens), before) == is_symmetry


@pytest.mark.parametrize(("gauges", "same"), [([], True), (["--model.gauges=[]"], False)])
def test_a_scrambled_start_changes_adamws_losses_and_not_ddcadams(gauges, same):
    options = [*OFF, *gauges, "--trainer.precision=64", "--model.schedule=null"]
    plain = fit("clock", *options, run_dir="plain")
    moved = fit("clock", *options, "--trainer.callbacks+=Scramble")
    assert moved["weights/norm"] > 1.1 * plain["weights/norm"]
    assert (moved["val/loss"] == pytest.approx(plain["val/loss"], rel=1e-6)) == same


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bfloat16_is_preferred_only_where_the_hardware_has_it(native, precision, monkeypatch):
    assert "precision: 32-true" in Parser("fit", ["-c", "lm", "--trainer.accelerator=cpu"]).settings
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: native)
    assert f"precision: {precision}" in Parser("fit", ["-c", "lm"]).settings


def test_callbacks_change_no_weight():
    fit("clock", "--fisher.canonical=true", run_dir="on")
    assert "fisher/canonical/trace" in summary("on")
    assert not any(tag.startswith(("fisher", "gauge", "spectrum")) for tag in fit("clock", *OFF))
    torch.testing.assert_close(weights("on"), weights("run"), rtol=0, atol=0)


def test_given_frequencies_are_excluded_before_any_is_key():
    own, given = fit("clock", run_dir="own"), fit("clock", "--spectrum.frequencies=[1,2,3,4,5,6]")
    assert own["spectrum/key_frequencies"] == 0
    assert given["spectrum/restricted_loss"] < own["spectrum/restricted_loss"]
    assert given["spectrum/excluded_loss"] > own["spectrum/excluded_loss"]


def test_no_gauges_is_the_matched_baseline():
    plain = fit("clock", "--model.gauges=[]", run_dir="plain")
    fit("clock", "--model.optimizer=torch.optim.AdamW", run_dir="adamw")
    torch.testing.assert_close(weights("plain"), weights("adamw"))
    assert plain["gauge/rescale/drift"] > 1e3 * fit("clock")["gauge/rescale/drift"]


def test_gradient_clip_val_is_measured_in_the_frame():
    fit("clock", *OFF, "--trainer.gradient_clip_val=0.01", run_dir="trainer")
    fit("clock", *OFF, "--model.optimizer.max_grad_norm=0.01", run_dir="optimizer")
    fit("clock", *OFF)
    torch.testing.assert_close(weights("trainer"), weights("optimizer"), rtol=0, atol=0)
    assert not torch.equal(*(weights(run)["network.head.weight"] for run in ("trainer", "run")))


def test_fused_adamw_clips_under_mixed_precision():
    options = ["--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=0.01", *OFF]
    fit("clock-paper", *options, run_dir="plain")
    fit("clock-paper", *options, "--model.optimizer.fused=true")
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=1e-4)
    start = load_run("run", 0).model.state_dict()["network.head.weight"]
    assert (weights("run")["network.head.weight"] - start).abs().max() > 1e-3


def test_accumulated_batches_make_one_step_on_one_axis():
    common = [*OFF, "--trainer.precision=64"]
    fit("clock", *common, "--data.batch_size=20", run_dir="whole")
    fit("clock", *common, "--data.batch_size=10", "--trainer.accumulate_grad_batches=2")
    torch.testing.assert_close(weights("run"), weights("whole"))
    found, whole = (load_run(run).curves for run in ("run", "whole"))
    assert list(found["train/loss"]) == [1, 2, 3, 4, 5, 6]
    for tag in ("train/loss", "train/accuracy"):  # of the step's batch, and not of its last part
        assert found[tag] == pytest.approx(whole[tag])


@pytest.mark.parametrize("config", quick_only(["clock"], ["clock", "jepa-mlp"]))
def test_mixed_precision(config):
    assert_same_training(config, ["--trainer.precision=bf16-mixed"])


def test_load_run_gives_snapshots_splits_and_activations():
    fit("clock", "--snapshots.every=2", "--snapshots.per_decade=null")
    state = torch.get_rng_state()
    first, last = load_run("run", step=0), load_run("run")
    assert torch.equal(state, torch.get_rng_state())
    assert (first.steps, first.step, last.step) == ([0, 2, 4, 6], 0, 6)
    assert not torch.equal(first.model.network.head.weight, last.model.network.head.weight)

    tokens, answers = last.data.split("val")
    accuracy = (last.model(tokens).argmax(1) == answers).double().mean()
    assert accuracy == pytest.approx(last.summary["val/accuracy"])
    seen = last.activations(tokens, "blocks.0.mlp.neurons", "blocks.0.attention.pattern")
    assert seen["blocks.0.attention.pattern"].shape == (len(tokens), 4, 3, 3)
    neurons = last.model.logits_and_neurons(tokens)[1]
    torch.testing.assert_close(seen["blocks.0.mlp.neurons"][:, 2], neurons)
    assert last.model.network.tuned
    with pytest.raises(RunError, match=r"snapshots are \[0, 2, 4, 6\]"):
        load_run("run", step=3)


@pytest.mark.slow
def test_checkpoints_open_in_a_new_process_however_the_module_was_built():
    fit("clock", *OFF)
    optimizer, schedule = partial(DDCMuon, lr=0.02), partial(WarmupDecay, warmup_steps=2)
    module = Grokking(14, 3, 13, TransformerConfig(width=8), optimizer=optimizer, schedule=schedule)
    trainer = Trainer(max_steps=2, logger=False, limit_val_batches=0, accelerator="cpu", devices=1)
    trainer.fit(module, datamodule=ModularTable(13))
    trainer.save_checkpoint("python.ckpt")
    code = (
        "from gaugelab.lightning_modules import ForcedRotation, Grokking\n"
        "for path in ('run/checkpoints/last.ckpt', 'python.ckpt'):\n"
        "    print(Grokking.load_from_checkpoint(path, weights_only=True).network.head.in_features)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["16", "8"]


def test_an_operation_from_a_file_in_the_working_directory():
    Path("my_table.py").write_text(
        "from gaugelab.datamodules import Operation\n"
        "class Affine(Operation):\n"
        "    def __init__(self, slope: int):\n"
        "        self.slope = slope\n"
        "    def answer(self, a, b, modulus):\n"
        "        return self.slope * a + b\n"
    )
    found = fit("clock", "--data.operation=my_table.Affine", "--data.operation.slope=3")
    tokens, answers = load_run("run").data.split("train")
    assert torch.equal(answers, (3 * tokens[:, 0] + tokens[:, 1]) % 13)
    assert "spectrum/gini_additive" in found
    assert "spectrum/tuned_fraction" not in found


@pytest.mark.slow
def test_a_table_without_a_basis_says_so_once_and_goes_on():
    _, errors = finish(start(*small("clock", "--data.operation=s5_conjugate", "--run_dir=run")))
    assert errors.count("no Fourier basis") == errors.count("no element is an identity") == 1
    assert summary("run")["step"] == 6


def test_a_config_as_people_save_it_gives_the_same_settings(capsys):
    text = "# mine\nmodel:\n  init_args:\n    optimizer:\n      init_args:\n        lr: {}  # é\n"
    os.environ["HOME"] = str(Path.cwd())
    Path("clean.yaml").write_text(text.format("0.001"), "utf-8")
    Path("my config.yaml").write_text(text.format("1e-3"), "utf-8-sig", newline="\r\n")
    printed = []
    for name in ("clean.yaml", "~/my config.yaml"):
        with pytest.raises(SystemExit, match="0"):
            main(["fit", "-c", "clock", "-c", name, "--print_config"])
        printed.append(yaml.safe_load(capsys.readouterr().out))
    assert printed[0] == printed[1]
    assert printed[0]["model"]["init_args"]["optimizer"]["init_args"]["lr"] == 0.001
    assert printed[0]["fisher"] is not None


def test_configs_and_version_need_no_torch():
    code = "import sys; from gaugelab.cli.main import main; main(['configs']); main(['--version'])"
    out = subprocess.check_output(
        [sys.executable, "-c", code + "; print('torch' in sys.modules)"], text=True
    )
    assert {*CONFIGS} < {*out.split()}
    assert out.split()[-1] == "False"


def test_gauges_prints_the_table(capsys):
    main(["gauges", "-c", "clock", "--model.transformer.positions=rope"])
    assert "rope_rotation         64  blocks.0.attention.query" in capsys.readouterr().out
