"""The Python examples in the README and the manual run, and do what they say."""

import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from runs import finish, fit, refusal, small, start

from gaugelab import configs
from gaugelab.cli import load_run
from gaugelab.cli.main import main
from gaugelab.optim import DDCAdam, DDCMuon

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def examples(page):
    """The namespace after each Python block of a page, by the heading above the block."""
    found, namespace = {}, {"__name__": "example"}
    for section in re.split(r"^#+ (?=[A-Z`])", (ROOT / page).read_text("utf-8"), flags=re.M):
        for code in re.findall(r"^```python\n(.*?)^```", section, flags=re.M | re.S):
            exec(compile(code, page, "exec"), namespace)
            found[section.partition("\n")[0]] = dict(namespace)
    return found


def test_the_optimizers_in_three_kinds_of_loop():
    found = examples("docs/optimizers.md")
    plain = found["In a PyTorch loop"]
    assert plain["loss"] < 0.5
    assert {gauge.kind for gauge in plain["gauges"]} == {"rescale", "norm_scale", "logit_shift"}

    trainer = found["In your own LightningModule"]["trainer"]
    assert isinstance(trainer.optimizers[0], DDCMuon)
    assert trainer.callback_metrics["gauge/rescale/drift"] < 1e-5
    assert trainer.callback_metrics["fisher/lambda_max"] > 0

    hugging_face = found["With Hugging Face's `Trainer`"]
    assert isinstance(hugging_face["optimizer"], DDCAdam)
    losses = [
        entry["loss"] for entry in hugging_face["trainer"].state.log_history if "loss" in entry
    ]
    assert losses[-1] < losses[0] - 0.5
    trained = [p.detach().clone() for p in hugging_face["llama"].parameters()]
    hugging_face["trainer"].train(resume_from_checkpoint="llama/checkpoint-10")
    torch.testing.assert_close(list(hugging_face["llama"].parameters()), trained, rtol=0, atol=0)


@pytest.mark.slow
def test_a_task_a_model_a_gauge_and_a_callback_in_one_file(monkeypatch):
    page = "docs/extending.md"
    Path("my_task.py").write_text("\n".join(blocks(page, "python")))
    for name, text in zip(("parity.yaml", "two.yaml"), blocks(page, "yaml"), strict=True):
        Path(name).write_text(text)
    monkeypatch.delitem(sys.modules, "my_task", raising=False)
    for line in blocks(page, "bash")[0].splitlines():
        args = shlex.split(line)[1:]
        finish(start(*args)) if args[0] == "sweep" else main(args)
    for run in map(load_run, ("runs/parity", "runs/two/seed=1")):
        bits, parities = run.data.split("val")
        assert (run.model(bits).argmax(1) == parities).float().mean() > 0.99
        assert [tag for tag in run.summary if "drift" in tag] == ["gauge/rescale/drift"]
        assert run.summary["parity/relevant_share"] > 0.8
    assert "parity/relevant_share" in Path("runs/two/report.html").read_text("utf-8")


def test_the_readmes_two_lines_and_the_sweeps_that_the_claims_name():
    named = re.findall(r"\| `([a-z-]+)` \| [hdn][oe]", (ROOT / "docs/claims.md").read_text("utf-8"))
    named += re.findall(r"gaugelab sweep (\S+)", "".join(blocks("README.md", "bash")))
    assert len(named) > 20
    assert {*named} <= {*configs.descriptions(configs.SWEEPS)}
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    names = {"model": model, "example_input": torch.randn(2, 4)}
    exec(blocks("README.md", "python")[0], names)
    assert {gauge.kind for gauge in names["optimizer"].gauges} == {"rescale", "logit_shift"}


def test_the_manuals_first_commands_on_a_smaller_table(capsys):
    Path("mine.yaml").write_text("trainer: {log_every_n_steps: 5}")
    shrunk = [*small("clock", steps=3)[3:], "--data.modulus=13"]
    for line in blocks("docs/runs.md", "bash")[0].splitlines():
        args = shlex.split(line, comments=True)[1:]
        if args[0] == "prepare":
            small("jepa-mlp")  # writes the miniature data
            args += ["--data.val_size=11"]
        main(args + shrunk * (args[0] == "fit"))
    out = capsys.readouterr().out
    assert out.count("trained  3 steps") == 7
    assert all(text in out for text in ("DDCMuon(lr=0.01", "val/loss", "logit_shift", "ready"))


def test_the_manuals_config_and_its_commands_with_lightnings_callbacks():
    Path("mine.yaml").write_text(blocks("docs/runs.md", "yaml")[0])
    shrunk = [*small("clock", steps=3)[3:], "--fisher=null", "--spectrum=null"]
    main(["fit", "-c", "mine.yaml", *shrunk])
    for line in blocks("docs/lightning.md", "bash")[0].splitlines():
        main(shlex.split(line)[1:] + shrunk)
    assert [load_run(path).step for path in Path().glob("runs/*/*")] == [3] * 4


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    inits = [
        path for top in listed["package-dir"].values() for path in (ROOT / top).rglob("__init__.py")
    ]
    found = {".".join(("gaugelab", *path.parent.relative_to(ROOT).parts)) for path in inits}
    assert found == {*listed["packages"]}


def test_gauges_by_hand():
    assert [
        gauge.kind for gauge in examples("docs/gauges.md")["Stating gauges by hand"]["gauges"]
    ] == [
        "rescale",
        "logit_shift",
    ]


@pytest.mark.parametrize(
    "page", ["README.md", "CHANGELOG.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text("utf-8"))
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []


def test_the_notebook_example():
    fit(
        "clock",
        "--fisher=null",
        "--trainer.val_check_interval=50",
        run_dir="runs/clock/001",
        steps=100,
    )
    found = examples("docs/runs.md")["In a notebook"]
    assert found["seen"]["blocks.0.mlp.neurons"].shape == (len(found["tokens"]), 3, 64)
    assert list(found["accuracy"]) == [50, 100]


def test_the_fisher_example():
    assert len(examples("docs/measurements.md")["FisherSpectrum"]["spectrum"].eigenvalues) == 5


@pytest.mark.slow
def test_the_examples_of_the_coefficient_the_orders_and_alignment():
    estimate = examples("docs/learning-coefficient.md")["The learning coefficient"]["estimate"]
    assert estimate.mean == pytest.approx(22, rel=0.05)
    scans = examples("docs/measurements.md")["The order at one checkpoint"]["scans"]
    assert scans["0"].order == pytest.approx(3, abs=0.02)
    found = examples("docs/comparing.md")["Aligning in Python"]
    torch.testing.assert_close(found["aligned"].state_dict(), found["reference"].state_dict())


@pytest.mark.slow
def test_the_tutorial_runs_and_finds_what_it_says(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", 4)
    claims = """
assert accuracy() > 0.99 and branch.summary["grok/step"] > run.summary["grok/step"]
assert branch.summary["spectrum/tuned_fraction"] < run.summary["spectrum/tuned_fraction"]
assert without["key"] < 0.2 and without["other"] > 0.9 and patched > 0.9
assert all(0 < estimate.error < estimate.mean for estimate in estimates.values())
"""
    notebook.cells.append(nbformat.v4.new_code_cell(claims))
    NotebookClient(notebook, timeout=900).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 5


@pytest.mark.slow
def test_the_commands_and_the_sweep_that_branch():
    shrunk = [*small("clock", steps=600)[3:], "--fisher=null", "--trainer.val_check_interval=200"]
    page = "docs/branches.md"
    for line in "".join(blocks(page, "bash")[:2]).replace("\\\n", "").splitlines():
        args = shlex.split(line, comments=True)[1:]
        main(args + [*shrunk, "--trainer.log_every_n_steps=100"] * ("-c" in args))
    assert load_run("runs/b").summary["branch_step"] == 500
    Path("decay.yaml").write_text(blocks(page, "yaml")[0])
    assert "runs/base/seed=0: it is not a run" in refusal(["sweep", "decay.yaml", "--out=out"])


def test_the_examples_of_interventions_and_of_groups():
    fit("clock", "--fisher=null", run_dir="runs/clock/001")
    found = examples("docs/interventions.md")["TransformerLens"]
    torch.testing.assert_close(found["logits"][:, -1], found["run"].model(found["tokens"]))
    assert not torch.equal(found["ablated"], found["patched"])
    group = examples("docs/groups.md")["In Python"]["group"]
    assert [irrep.shape[1] for irrep in group.irreps] == [1, 1, 2]
