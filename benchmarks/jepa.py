"""An epoch of BRo-JEPA's MLP through `gaugelab fit`, beside a per-item DataLoader over MNIST."""

import os
import random

import torch
from fitting import fit
from timing import DEVICE, Seconds, now, race
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

from gaugelab.lightning_modules import Jepa

ROOT = os.environ.get("GAUGELAB_DATA", "data")
BATCH, STEPS = 128, 55_000 // 128


class Pairs(Dataset):
    def __init__(self) -> None:
        self.mnist = MNIST(ROOT, transform=ToTensor(), download=True)
        self.by_digit = [(self.mnist.targets == d).nonzero()[:, 0].tolist() for d in range(10)]

    def __len__(self) -> int:
        return BATCH * STEPS

    def __getitem__(self, index: int) -> tuple[tuple[Tensor, int], int, Tensor, int]:
        (image, digit), step = self.mnist[index], random.choice((-1, 1))
        target, _ = self.mnist[random.choice(self.by_digit[(digit + step) % 10])]
        return (image, step), digit, target, 2


def per_item(pairs: Pairs, accuracies: list[float]) -> Seconds:
    """Our model and loss in a bare loop, so that the data path is the only difference."""
    model = Jepa(seen=[-1, 1], unseen=[2], ema=0.9).to(DEVICE)
    optimizer = torch.optim.AdamW(model.network.parameters(), 2e-3, weight_decay=0.1, fused=True)
    start = now()
    for batch in DataLoader(pairs, BATCH, shuffle=True, num_workers=torch.get_num_threads()):
        scores = model.train_score(model.transfer_batch_to_device(batch, DEVICE, 0))
        optimizer.zero_grad()
        scores["loss"].mean().backward()
        model.optimizer_step(0, 0, optimizer)
    accuracies.append(float(scores["accuracy"].float().mean()))
    return Seconds(now() - start)


def command(accuracies: list[float]) -> Seconds:
    data = [f"--data.root={ROOT}", f"--data.batch_size={BATCH}", "--data.augment=0"]
    adamw = ["--model.optimizer=torch.optim.AdamW", "--model.optimizer.fused=true"]
    length = [f"--trainer.max_steps={STEPS}", f"--trainer.val_check_interval={STEPS}"]
    seconds, summary = fit("jepa-mlp", *data, *adamw, *length, "--model.schedule=null")
    accuracies.append(summary["train/accuracy"])
    return seconds


if __name__ == "__main__":
    pairs, accuracies = Pairs(), []
    contenders = {
        "a per-item DataLoader": lambda: per_item(pairs, accuracies),
        "gaugelab fit": lambda: command(accuracies),
    }
    race("An epoch of BRo-JEPA's MLP", contenders, rounds=3)
    assert min(accuracies) > 0.85, accuracies  # of the last batch: the draws differ
