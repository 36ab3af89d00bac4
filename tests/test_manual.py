"""The Python examples in the README and the manual run, and do what they say."""

import re
from pathlib import Path

import pytest
import torch
from runs import fit

from gaugelab.optim import DDCAdam, DDCMuon

ROOT = Path(__file__).parents[1]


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


def test_gauges_by_hand():
    assert [
        gauge.kind for gauge in examples("docs/gauges.md")["Stating gauges by hand"]["gauges"]
    ] == [
        "rescale",
        "logit_shift",
    ]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))])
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
