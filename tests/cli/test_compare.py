"""`gaugelab compare`, against figures worked out here from the two runs."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from runs import files, fit, refusal
from torch import nn

from gaugelab.callbacks.measures.comparison import barrier, layer_similarities
from gaugelab.cli import load_run
from gaugelab.cli.main import main

PLAIN = ["--fisher=null", "--drift=null", "--spectrum=null"]


def compare(*args):
    main(["compare", *args, "--out=out"])
    return json.loads(Path("out/comparison.json").read_text())


@pytest.mark.figures
def test_two_seeds_are_compared_on_what_neither_has_seen(capsys):
    for seed, name in enumerate("ab"):
        fit(
            "clock",
            *PLAIN,
            *(f"--{n}={seed}" for n in ("seed_everything", "data.split_seed")),
            run_dir=name,
            steps=30,
        )
    before = files("a"), files("b")
    found, (a, b) = compare("a", "b"), map(load_run, "ab")
    assert (files("a"), files("b")) == before

    tokens, answers = a.data.split("val")
    unseen = ~(tokens[:, None] == b.data.split("train")[0]).all(2).any(1)
    tokens, answers = tokens[unseen], answers[unseen]
    p, q = (run.model(tokens).detach().log_softmax(1) for run in (a, b))
    assert found["samples"] == len(tokens) < a.data.size("val")
    assert found["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-4)
    assert found["reverse_kl"] == pytest.approx(float((q.exp() * (q - p)).sum(1).mean()), rel=1e-4)
    assert found["agreement"] == pytest.approx(float((p.argmax(1) == q.argmax(1)).double().mean()))

    ends = [float(F.nll_loss(x, answers)) for x in (p, q)]
    for line in (found["unaligned"], found["aligned"]):
        assert line["losses"][::10] == pytest.approx(ends, rel=1e-4)
    halfway = {n: (w + b.model.state_dict()[n]) / 2 for n, w in a.model.state_dict().items()}
    a.model.load_state_dict(halfway)
    middle = F.cross_entropy(a.model(tokens), answers).item()
    assert found["unaligned"]["losses"][5] == pytest.approx(middle, rel=1e-4)
    assert found["aligned"]["distance"] < 0.8 * found["unaligned"]["distance"]
    assert Path("out/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert f"{len(tokens)} samples that neither was trained on" in capsys.readouterr().out


def test_twins_are_one_function_and_one_point():
    options = [*PLAIN, "--trainer.precision=64", "--trainer.gradient_clip_val=null"]
    fit("lm-quick", *options, "--model.optimizer=DDCAdam", run_dir="a")
    scrambled = ["--model.optimizer=DDCAdam", "--trainer.callbacks+=Scramble"]
    fit("lm-quick", *options, *scrambled, run_dir="b")
    found = compare("a", "b")
    assert (found["kl"], found["agreement"]) == pytest.approx((0, 1), abs=1e-8)
    assert list(found["cka"].values()) == pytest.approx([1] * len(found["cka"]), abs=1e-5)
    assert {"blocks.1", "blocks.0.mlp.up", "head"} <= found["cka"].keys()
    assert found["aligned"]["distance"] < 1e-5 < 0.1 < found["unaligned"]["distance"]
    assert found["aligned"]["barrier"] < 1e-5 < 1e-2 < found["unaligned"]["barrier"]


@pytest.mark.slow
def test_snapshots_by_file_or_by_step():
    fit("clock", *PLAIN)
    by_file = compare("run/snapshots/step-0000000.pt", "run/checkpoints/last.ckpt")
    assert [run["step"] for run in by_file["runs"]] == [0, 6]
    assert compare("run", "run", "--steps", "0", "last") == by_file
    main(["compare", "run", "run"])
    assert json.loads(Path("runs/compare/001/comparison.json").read_text())["kl"] == 0


def test_other_architectures_are_compared_as_functions_alone(capsys):
    fit("clock", *PLAIN, run_dir="a")
    fit("clock", *PLAIN, "--model.transformer.width=8", run_dir="b")
    found = compare("a", "b")
    assert found["kl"] > 0
    assert 0 < found["cka"]["embedding"] < 1
    assert "aligned" not in found
    assert "not compared. Only models of one architecture" in capsys.readouterr().out


def test_equal_shapes_with_another_activation_are_not_one_architecture(capsys):
    fit("clock", *PLAIN, run_dir="a")
    fit("clock", *PLAIN, "--model.transformer.activation=squared_relu", run_dir="b")
    assert "unaligned" not in compare("a", "b")
    assert "The same weights compute other things" in capsys.readouterr().out


@pytest.mark.parametrize(
    "config",
    [
        "jepa-mlp",
        *(
            pytest.param(config, marks=pytest.mark.slow)
            for config in ("jepa-cnn", "vit-quick", "pfe", "ordinal", "synthetic-norm", "lm-llama")
        ),
    ],
)
def test_every_family_keeps_its_loss_when_aligned(config):
    fit(config, "--fisher=null", "--snapshots.every=3", "--model.optimizer.lr=1e-2")
    found = compare("run", "run", "--steps", "3", "last", "--points=3")
    assert found["aligned"]["losses"][::2] == pytest.approx(found["unaligned"]["losses"][::2], 1e-4)
    assert found["kl"] > 0


def test_mistakes_are_named_and_nothing_is_written():
    fit("clock", *PLAIN, run_dir="a")
    fit("clock", *PLAIN, "--data.modulus=7", run_dir="b")
    before = files(".")
    assert "0 held-out samples in common" in refusal(["compare", "a", "b"])
    assert "not a run folder" in refusal(["compare", "a", "nowhere"])
    assert "no weights from step 5" in refusal(["compare", "a", "a", "--steps", "5", "last"])
    assert "one of its snapshots" in refusal(["compare", "a", "a/config.yaml"])
    assert "at least 4" in refusal(["compare", "a", "a", "--samples=0"])
    assert "is a file" in refusal(["compare", "a", "a", "--out=a/config.yaml"])
    assert files(".") == before


def test_cka_is_that_of_the_unbiased_hsic():
    """Song et al.'s formula, term by term."""
    models, x = [nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 2)) for _ in "ab"], torch.randn(9, 5)
    rows = [model[0](x).detach().double() for model in models]
    k, m = ((r @ r.T).fill_diagonal_(0) for r in rows)

    def hsic(a, b):
        return (a @ b).trace() + a.sum() * b.sum() / (8 * 7) - 2 * (a @ b).sum() / 7

    expected = hsic(k, m) / (hsic(k, k) * hsic(m, m)).sqrt()
    assert layer_similarities(models, [{}, {}], [x])["0"] == pytest.approx(float(expected), 1e-4)


def test_a_barrier_is_measured_from_the_line_between_the_ends():
    assert barrier([1.0, 4.0, 4.5, 4.0]) == pytest.approx(2)
    assert barrier([0.1, 0.1, 0.7]) == 0


@pytest.mark.slow
def test_alignment_halves_the_barrier_between_two_language_models(real_data):
    options = [f"--data.path={real_data / 'text/tinyshakespeare.txt'}", "--trainer.max_steps=300"]
    for seed in "01":
        run = [f"--seed_everything={seed}", f"--run_dir={seed}"]
        main(
            ["fit", "-c", "lm-quick", "--fisher=null", "--trainer.accelerator=cpu", *options, *run]
        )
    found = compare("0", "1", "--samples=64", "--points=3")
    assert found["aligned"]["barrier"] < found["unaligned"]["barrier"] / 2
