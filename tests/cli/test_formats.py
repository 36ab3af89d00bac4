"""Checkpoints kept from each format: every later release must open, evaluate and resume them.

`PYTHONPATH=tests python tests/cli/test_formats.py` writes those of the current format. Never
rewrite those of a released one.
"""

import json
import os
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import pytest
import torch
from runs import fit, small, summary

from gaugelab.cli.folder import FORMAT
from gaugelab.cli.main import main

KEPT = Path(__file__).resolve().parents[1] / "checkpoints"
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
    "path", sorted(KEPT.glob("*/*.ckpt")), ids=lambda p: f"{p.parent.name}-{p.stem}"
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


if __name__ == "__main__":
    (target := KEPT / f"format-{FORMAT}").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for config, options in TINY.items():
            fit(config, *options, run_dir=config, steps=3)
            shutil.copy(f"{config}/checkpoints/last.ckpt", target / f"{config}.ckpt")
