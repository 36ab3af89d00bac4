"""Run the real command on the shipped configs, shrunk to a few seconds."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from tiny_models import TEXT, tiny_image_model, tiny_language_model

from gaugelab import configs
from gaugelab.cli import load_run
from gaugelab.cli.main import main
from gaugelab.datamodules.image_files import read_classes

CONFIGS = list(configs.descriptions())
LARGE = ("jepa-resnet", "lm", "vit-imagenet100")  # their models are not shrunk
_SMALL = {
    "clock": ["--data.modulus=13", "--data.batch_size=21", "--model.transformer.width=16"],
    "grok": ["--data.modulus=13", "--data.batch_size=21", "--model.transformer.depth=3"],
    "synthetic": ["--data.samples=101", "--data.batch_size=21"],
    "ordinal": ["--data.num_items=8"],
    "pfe": ["--data.pairs=203", "--data.batch_size=21", "--model.primes=[3,5,7,11]"],
    "lm": [
        "--data.path=text.txt",
        "--data.context=8",
        "--data.batch_size=5",
        "--data.val_windows=11",
    ],
    "vit": [
        "--data.root=images",
        "--data.image_size=32",
        "--data.batch_size=5",
        "--data.num_workers=0",
    ],
    "hf": [
        "--model.name=tiny-lm",
        "--data.path=text.txt",
        "--data.context=8",
        "--data.batch_size=5",
        "--data.val_windows=11",
    ],
    "timm": ["--model.name=local-dir:tiny-timm", "--data.root=images", "--data.batch_size=5"],
    "jepa": ["--data.val_size=11", "--data.batch_size=5"],
}


def small(config, *options, steps=6):
    """The arguments of a short `fit`."""
    family = config.partition("-")[0]
    if family == "jepa":
        miniature_mnist(Path("data"))
    elif family in ("lm", "hf"):
        Path("text.txt").write_text(TEXT)
    elif family in ("vit", "timm"):
        miniature_images(Path("images"), 100 if config == "vit-imagenet100" else 7)
    if family == "hf" and not Path("tiny-lm").exists():
        tiny_language_model("tiny-lm")
    elif family == "timm" and not Path("tiny-timm").exists():
        tiny_image_model("tiny-timm")
    trainer = [
        f"max_steps={steps}",
        "val_check_interval=3",
        "log_every_n_steps=1",
        "accelerator=cpu",
    ]
    probe = ["top_k=2", "probe_size=7", "every=3", "per_decade=null", "trace_samples=2"]
    if config in LARGE:
        probe = ["top_k=1", "probe_size=3", "every=100", "tolerance=0.5", "trace_samples=2"]
    shrunk = [
        *(f"--trainer.{x}" for x in trainer),
        *(f"--fisher.{x}" for x in probe),
        *_SMALL[family],
        *["--llc.steps=200", "--llc.chains=2", "--llc.localization=1000"]
        * ("coefficient" in config),
    ]
    return ["fit", "-c", config, *shrunk, *options]


def fit(config, *options, run_dir="run", steps=6):
    """Train in this process, and return the summary."""
    main(small(config, f"--run_dir={run_dir}", *options, steps=steps))
    return summary(run_dir)


def assert_same_training(config, options, common=()):
    """With `options`, the training loss falls as it does without them, to a fifth of that fall."""
    common = [*common, "--model.schedule=null", "--model.optimizer.lr=3e-3", "--fisher=null"]
    runs = {"found": options, "expected": [], "idle": ["--model.optimizer.lr=0"]}
    for name, own in runs.items():
        fit(config, *common, *own, "--trainer.val_check_interval=100", run_dir=name, steps=30)
    found, expected, idle = (
        sum(list(load_run(name).curves["train/loss"].values())[-10:]) for name in runs
    )
    assert expected < 0.99 * idle
    assert idle - found == pytest.approx(idle - expected, rel=0.2)


def start(*args, **options):
    """The command in a process of its own."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "gaugelab.cli", *args]
    return subprocess.Popen(command, env=environment, **pipes | options)


def finish(process, code=0):
    try:
        out, errors = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == code, errors
    return out, errors


def refusal(args):
    """The short message with which the command ends."""
    with pytest.raises(SystemExit) as caught:
        main(args)
    message = caught.value.code
    assert isinstance(message, str)
    assert len(message) < 500
    return message


def files(folder):
    """The contents of every file under a folder, and every folder's name."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def weights(run_dir):
    return torch.load(Path(run_dir, "checkpoints/last.ckpt"), weights_only=True)["state_dict"]


def miniature_images(root, classes):
    """ImageNet's layout, with the first classes of the real list. Each has its own colour."""
    rng = torch.Generator().manual_seed(0)
    for name in read_classes(root, "cmc")[:classes] * (not root.exists()):
        colour = torch.randint(200, (3,), generator=rng)
        for split, count in (("train", 2), ("val", 1)):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = colour + torch.randint(55, (40 + 9 * index, 44, 3), generator=rng)
                Image.fromarray(pixels.byte().numpy()).save(root / split / name / f"{index}.JPEG")


def miniature_mnist(root, sizes=(("train", 71), ("t10k", 23))):
    """MNIST's own file format. Digit d is a bright band in rows 2d + 4 and 2d + 5, over noise."""
    raw, rng = root / "MNIST" / "raw", torch.Generator().manual_seed(0)
    raw.mkdir(parents=True, exist_ok=True)
    for name, count in sizes:
        digits = torch.arange(count) % 10
        images = torch.randint(60, (count, 28, 28), generator=rng)
        images[(torch.arange(28) // 2 - 2 == digits[:, None])] = 255
        for kind, header, values in (
            ("images-idx3", struct.pack(">4i", 0x803, count, 28, 28), images),
            ("labels-idx1", struct.pack(">2i", 0x801, count), digits),
        ):
            (raw / f"{name}-{kind}-ubyte").write_bytes(header + values.byte().numpy().tobytes())
