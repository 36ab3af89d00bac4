"""`make gpu-check`: the CUDA tests and two benchmarks, as one table in `build/gpu-check.md`.

Without a GPU it rehearses on the CPU, at smaller sizes.
"""

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from timing import DEVICE, race
from torch import nn

from gaugelab.optim import DDCAdam, find_gauges, param_groups

ROOT, ON_GPU = Path(__file__).parents[1], DEVICE.type == "cuda"
Row = tuple[str, str, str]  # what was checked, the result, and the aim


def tests() -> tuple[Row, bool]:
    chosen = ["tests/test_cuda.py", "tests/test_devices.py", "-k", "cuda"]
    workers = ["--numprocesses=logical", "--maxprocesses=14", "--dist=worksteal"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, *chosen]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return ("The CUDA tests", done.stdout.splitlines()[-1], "no failure"), done.returncode == 0


def grokking_steps() -> Iterator[Row]:
    if not find_spec("transformer_lens"):
        yield "Steps a second, against TransformerLens", "TransformerLens is not installed", "10x"
        return
    from grokking import full_batch

    ours = full_batch(312 if ON_GPU else 22)
    peer = min(ours.pop(name) for name in list(ours) if name.startswith("TransformerLens"))
    for name, seconds in ours.items():
        result = f"{1 / seconds:,.0f} against {1 / peer:,.0f}: {peer / seconds:.1f}x"
        yield f"Steps a second, {name}, against TransformerLens at its best", result, "10x"


def vit_step() -> Row:
    model = timm.create_model("vit_small_patch16_224", num_classes=100).to(DEVICE)
    images = torch.randn(256 if ON_GPU else 2, 3, 224, 224, device=DEVICE)
    labels, twin = torch.randint(100, (len(images),), device=DEVICE), deepcopy(model)

    def stepper(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()

        return step

    gauges = find_gauges(model, images[:1], logits=True)
    contenders = {
        "fused AdamW": stepper(twin, torch.optim.AdamW(param_groups(twin), 1e-4, fused=True)),
        "DDCAdam": stepper(model, DDCAdam(param_groups(model), gauges, lr=1e-4)),
    }
    title = f"A training step of ViT-S on {len(images)} images"
    peer, ours = race(title, contenders, rounds=5 if ON_GPU else 1, calls=10).values()
    result = f"{1000 * ours:.1f} against {1000 * peer:.1f} ms: {ours / peer - 1:+.1%}"
    return f"{title}, DDCAdam against fused AdamW", result, "+5%"


if __name__ == "__main__":
    tested, passed = tests()
    rows = [("check", "result", "aim"), ("---",) * 3, tested, *grokking_steps(), vit_step()]
    hardware = torch.cuda.get_device_name() if ON_GPU else "A rehearsal on the CPU"
    lines = [f"{hardware}, torch {torch.__version__}, Python {platform.python_version()}", ""]
    table = "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows), ""])
    (ROOT / "build").mkdir(exist_ok=True)
    (ROOT / "build/gpu-check.md").write_text(table, "utf-8")
    print(f"\n{table}")
    sys.exit(not passed)
