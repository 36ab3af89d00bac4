"""Checkpoints kept from each format: every later release must open, evaluate and resume them.

`PYTHONPATH=tests python tests/cli/test_formats.py` writes those of the current format. Never
rewrite those of a released one. `step-4.pt` holds the weights that each format's own code reached
one step later, and `sweep.zip` a sweep's folder without its figures and logs.
"""

import json
import os
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import pytest
import torch
from marks import quick_only
from runs import finish, fit, refusal, small, start, summary, weights

from gaugelab.cli import load_run
from gaugelab.cli.files import FORMAT
from gaugelab.cli.main import main
from gaugelab.optim import canonical_weights

KEPT = Path(__file__).resolve().parents[1] / "checkpoints"
QUICK = [*KEPT.glob("format-1/*.ckpt"), *KEPT.glob(f"format-{FORMAT}/clock.ckpt")]
_THIN = [
    "--model.transformer.width=4",
    "--model.transformer.heads=1",
    "--model.transformer.depth=1",
]
_VIT = {"patch_size": 4, "embed_dim": 4, "depth": 1, "num_heads": 1}
TINY = {
    "clock": _THIN,
    "ordinal": _THIN,
    "lm-quick": [*_THIN, "--model.optimizer=DDCShampoo"],
    "synthetic-norm": ["--model.width=4"],
    "pfe": ["--model.primes=[3]", "--data.modulus=3", "--model.optimizer=DDCMuon"],
    "jepa-mlp": ["--model.mlp_width=2"],
    "vit-quick": [f"--model.options={json.dumps(_VIT)}", "--fisher.probe_size=2"],
}


def test_the_current_format_has_a_checkpoint_of_each_family():
    assert {path.stem for path in (KEPT / f"format-{FORMAT}").glob("*.ckpt")} == set(TINY)


@pytest.mark.parametrize(
    "path",
    quick_only(QUICK, sorted(KEPT.glob("*/*.ckpt"))),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_a_kept_checkpoint(path):
    small(path.stem)  # writes the miniature data
    checkpoint = torch.load(path, weights_only=True)
    package, _, name = checkpoint["hyper_parameters"]["_class_path"].rpartition(".")
    module = getattr(import_module(package), name).load_from_checkpoint(path, weights_only=True)
    torch.testing.assert_close(module.state_dict(), checkpoint["state_dict"], rtol=0, atol=0)

    Path("read").mkdir()
    main(["validate", f"--ckpt_path={path}", "--run_dir=read"])
    found = json.loads(Path("read/validate.json").read_text())["val/loss"]
    assert found == pytest.approx(checkpoint["gaugelab"]["values"]["val/loss"], rel=1e-3)
    main(["fit", f"--ckpt_path={path}", "--run_dir=run", "--trainer.max_steps=4"])
    assert summary("run")["step"] == 4

    # The step after the resume is the one that the writer took, which needs the moments.
    expected = torch.load(path.with_name("step-4.pt"), weights_only=True)[path.stem]
    module = load_run("run").model
    states = (checkpoint["state_dict"], weights("run"), expected)
    before, found, expected = (canonical(module, state) for state in states)
    assert (found - expected).norm() < 0.02 * (before - expected).norm()


def test_a_sweep_of_format_1_opens_reports_resumes_and_knows_its_text(capsys):
    shutil.unpack_archive(KEPT / "format-1/sweep.zip")
    folder = "out/lr=0.01,seed=0"
    for step in (None, 0):
        run = load_run(folder, step)
        assert run.model(run.data.split("val")[0]).shape == (11, 8, 256)
    assert list(run.curves["val/loss"]) == [2, 4]
    main(["report", "out"])
    losses = [summary(f"out/lr=0.01,seed={seed}")["val/loss"] for seed in (0, 1)]
    assert f"lr=0.01: val/loss {sum(losses) / 2:.4g}" in capsys.readouterr().out

    grown = Path("sweep.yaml").read_text().replace("[0, 1]", "[0, 1, 2]")
    Path("sweep.yaml").write_text(grown)
    assert "was gaugelab.optim.DDCAdam" in refusal(["sweep", "sweep.yaml", "--out=out"])
    # The changelog's step for a sweep of `lm-quick`, whose optimizer was DDCAdam.
    old_optimizer = "options:\n  model.optimizer: DDCAdam\n  model.optimizer.betas: [0.9, 0.98]\n"
    Path("sweep.yaml").write_text(grown.replace("options:\n", old_optimizer))
    Path("other.txt").write_text(Path("text.txt").read_text().replace("times", "TIMES"))
    assert "not the data" in refusal(["sweep", "sweep.yaml", "--out=out", "--data.path=other.txt"])
    out, _ = finish(start("sweep", "sweep.yaml", "--out=out"))
    assert "2/3  had finished already" in out
    main(["report", "out"])
    assert "3 runs of 1 setting" in Path("out/report.html").read_text("utf-8")

    main(["fit", f"--run_dir={folder}", "--trainer.max_steps=6"])
    assert list(load_run(folder).curves["val/loss"]) == [2, 4, 6]


def canonical(module, state):
    """Two formats may hold a chain of units at different points of one orbit."""
    module.load_state_dict(state, strict=False)
    values = canonical_weights(module.symmetries.only("rescale", "logit_shift"))
    return torch.cat([values.get(p, p).detach().flatten() for p in module.network.parameters()])


if __name__ == "__main__":
    (target := KEPT / f"format-{FORMAT}").mkdir(parents=True, exist_ok=True)
    continued = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for config, options in TINY.items():
            fit(config, *options, run_dir=config, steps=3)
            shutil.copy(f"{config}/checkpoints/last.ckpt", target / f"{config}.ckpt")
            main(["fit", f"--run_dir={config}", "--trainer.max_steps=4"])
            continued[config] = {k: v for k, v in weights(config).items() if "network." in k}
    torch.save(continued, target / "step-4.pt")
