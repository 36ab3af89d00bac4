"""Fine-tuning with DDCAdam's defaults beside AdamW, at AdamW's best rate and at twice that.

Give it the names of some models, or it runs them all. The folder `GAUGELAB_DATA` holds
`text/tinyshakespeare.txt` and `imagenette128/`. It fails if DDCAdam ends over `MARGIN` behind.
"""

import copy
import math
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import peft
import timm
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import AdamW, Optimizer

from gaugelab.cli.cpu import tune_process
from gaugelab.datamodules import ImageFolders, StreamDataModule, TextFile
from gaugelab.datamodules.stream import Split
from gaugelab.optim import DDCAdam, WarmupDecay, find_gauges, param_groups

ROOT = Path(os.environ.get("GAUGELAB_DATA", "data"))
MARGIN = 0.03  # nats of test loss
SEARCH_SEED, TEST_SEED = 0, 1


@dataclass(frozen=True)
class Task:
    """A pretrained model and its data. The search for a rate starts at `first_rate`."""

    build: Callable[[], nn.Module]
    data: StreamDataModule
    steps: int
    held_out: int  # samples scored in each of the validation and test splits
    first_rate: float


class Logits(nn.Module):
    """A Hugging Face language model as a map from tokens to logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


class Normalize(nn.Module):
    """From uint8 pixels to the inputs that a timm model was pretrained on."""

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean)[:, None, None])
        self.register_buffer("std", 255 * torch.tensor(std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def text_task(name: str, first_rate: float, scratch: Path, *, lora: bool = False) -> Task:
    def build() -> nn.Module:
        model = copy.deepcopy(pretrained)
        if lora:
            adapters = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
            model = peft.get_peft_model(model, adapters)
        return Logits(model)

    pretrained = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = (ROOT / "text" / "tinyshakespeare.txt").read_text(encoding="utf-8")
    path = scratch / "tokens.bin"
    np.array(tokenizer(text, verbose=False).input_ids, "<u2").tofile(path)
    data = TextFile(str(path), len(tokenizer), context=64, batch_size=2, test_fraction=0.5)
    return Task(build, data, steps=20, held_out=48, first_rate=first_rate)


def image_task(name: str, first_rate: float, scratch: Path, **options: int) -> Task:
    def build() -> nn.Module:
        model = timm.create_model(name, pretrained=True, num_classes=data.num_classes, **options)
        config = model.pretrained_cfg
        return nn.Sequential(Normalize(config["mean"], config["std"]), model)

    settings = {"image_size": 128, "batch_size": 16, "min_crop": 0.5, "rand_augment": 0}
    data = ImageFolders(
        str(ROOT / "imagenette128"), "all", cache_dir=str(scratch), test_fraction=0.5, **settings
    )
    return Task(build, data, steps=30, held_out=500, first_rate=first_rate)


TASKS: dict[str, Callable[[Path], Task]] = {
    "smollm2": partial(text_task, "HuggingFaceTB/SmolLM2-135M", 2e-4),
    "distilgpt2": partial(text_task, "distilbert/distilgpt2", 2e-4),
    "distilgpt2-lora": partial(text_task, "distilbert/distilgpt2", 1.28e-2, lora=True),
    "vit": partial(image_task, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 2e-4, img_size=128),
    "resnet": partial(image_task, "resnet18.a1_in1k", 1.6e-3),
}


def start(task: Task, seed: int) -> nn.Module:
    """The pretrained model. The seed draws its new head or its adapters."""
    torch.manual_seed(seed)
    return task.build()


def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def train(task: Task, model: nn.Module, optimizer: Optimizer, seed: int) -> None:
    """The seed fixes the batches, their crops and the dropout masks."""
    schedule = WarmupDecay(optimizer, warmup_steps=task.steps // 5, total_steps=task.steps)
    task.data.order_seed = seed
    torch.manual_seed(seed)
    model.train()
    for inputs, targets in islice(task.data.train_dataloader(), task.steps):
        loss(model, inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def evaluate(task: Task, model: nn.Module, split: Split) -> float:
    """The mean loss of `held_out` samples, spread evenly over the split."""
    model.eval()
    indices = torch.arange(task.held_out) * task.data.size(split) // task.held_out
    sums = [len(i) * loss(model, *task.data.batch(split, i)[:2]) for i in indices.split(8)]
    return float(sum(sums)) / task.held_out


def adamw_loss(task: Task, rate: float, seed: int, split: Split) -> float:
    model = start(task, seed)
    train(task, model, AdamW(param_groups(model), lr=rate, fused=True), seed)
    return evaluate(task, model, split)


def best_rate(task: Task) -> float:
    """Walk a factor-of-2 grid until AdamW's validation loss is no lower on either side."""

    @cache
    def score(rate: float) -> float:
        found = adamw_loss(task, rate, SEARCH_SEED, "val")
        print(f"  AdamW at {rate:g}: validation loss {found:.4f}", flush=True)
        return math.inf if math.isnan(found) else found

    rate = task.first_rate
    for factor in (2, 1 / 2):
        while score(rate) > score(factor * rate):
            rate *= factor
    return rate


def compare(name: str, task: Task) -> list[tuple[str, float]]:
    """For AdamW's best rate and twice that: a row of the table, and DDCAdam's loss less AdamW's."""
    task.data.setup("fit")
    best, before = best_rate(task), evaluate(task, start(task, TEST_SEED), "test")
    rows = []
    for rate in (best, 2 * best):
        theirs = adamw_loss(task, rate, TEST_SEED, "test")
        model = start(task, TEST_SEED)
        gauges = find_gauges(model, task.data.probe_inputs(2), logits=True)
        train(task, model, DDCAdam(param_groups(model), gauges, lr=rate), TEST_SEED)
        ours = evaluate(task, model, "test")
        gain = next((f"{g.action.gain_size:g}" for g in gauges.only("norm_scale")), "-")
        losses = f"{before:8.3f}{rate:9g}{theirs:8.3f}{ours:9.3f}{ours - theirs:+12.3f}"
        rows.append((f"{name:<16}{losses}{len(gauges):8}{gain:>11}", ours - theirs))
        print(f"  {rows[-1][0]}", flush=True)
    return rows


if __name__ == "__main__":
    names = sys.argv[1:] or list(TASKS)
    if unknown := [name for name in names if name not in TASKS]:
        sys.exit(f"There is no model {unknown[0]!r}: choose from {', '.join(TASKS)}.")
    tune_process()
    transformers.logging.disable_progress_bar()
    rows = []
    for name in names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            rows += compare(name, TASKS[name](Path(scratch)))
    print("\nTest loss after fine-tuning, in nats")
    print("model              start     rate   AdamW  DDCAdam  difference  gauges  gain size")
    print(*(row for row, _ in rows), sep="\n")
    if misses := sum(not difference <= MARGIN for _, difference in rows):
        sys.exit(f"DDCAdam ends more than {MARGIN} above AdamW in {misses} of {len(rows)} rows.")
