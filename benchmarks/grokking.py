"""Multiplication mod 113 through `gaugelab fit`, beside TransformerLens and our own bare loop."""

import math
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product

import torch
import torch.nn.functional as F
from fitting import fit
from timing import DEVICE, Seconds, now, race
from torch import Tensor, nn
from transformer_lens import HookedTransformer, HookedTransformerConfig

from gaugelab.datamodules import ModularTable
from gaugelab.lightning_modules.networks import Transformer
from gaugelab.optim import DDCAdam, WarmupDecay, find_gauges
from gaugelab.optim.muon import has_bfloat16

ADAMW = ["--model.optimizer=torch.optim.AdamW", "--model.optimizer.fused=true"]
MUON = [f"--model.optimizer{x}" for x in ("=DDCMuon", ".lr=0.04", ".adjust_lr_fn=match_rms_adamw")]
BETAS = (0.9, 0.98)
WARM_UP = 12  # steps that are not timed, in which things are compiled
warnings.filterwarnings("ignore", "HookedTransformer is deprecated")


class Hooked(nn.Module):
    """TransformerLens with the shape and the weights of `ours`, and its biases frozen at zero."""

    def __init__(self, ours: Transformer, bfloat16: bool = False) -> None:
        super().__init__()
        self.bfloat16_autocast = bfloat16
        shape = {"n_layers": 1, "d_model": 128, "n_heads": 4, "d_head": 32, "d_mlp": 512}
        sizes = {"n_ctx": 3, "d_vocab": ours.vocab_size, "d_vocab_out": ours.head.out_features}
        plain = {"act_fn": "relu", "normalization_type": None, "device": DEVICE.type}
        self.hooked = HookedTransformer(HookedTransformerConfig(**shape, **sizes, **plain))
        attention, mlp = ours.blocks[0].attention, ours.blocks[0].mlp
        weights = {
            "embed.W_E": ours.embedding.weight,
            "pos_embed.W_pos": ours.position.weight,
            "blocks.0.attn.W_Q": attention.query.weight.view(4, 32, 128).mT,
            "blocks.0.attn.W_K": attention.key.weight.view(4, 32, 128).mT,
            "blocks.0.attn.W_V": attention.value.weight.view(4, 32, 128).mT,
            "blocks.0.attn.W_O": attention.output.weight.T.view(4, 32, 128),
            "blocks.0.mlp.W_in": mlp.up.weight.T,
            "blocks.0.mlp.W_out": mlp.down.weight.T,
            "unembed.W_U": ours.head.weight.T,
        }
        self.hooked.load_state_dict(weights, strict=False)
        for name, parameter in self.hooked.named_parameters():
            parameter.requires_grad_(name in weights)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.bfloat16_autocast):
            return self.hooked(tokens)[:, -1]


def begin(seed: int, batch_size: int | None) -> tuple[Transformer, ModularTable]:
    """The weights and the order of batches that the command has with this seed."""
    torch.manual_seed(seed)
    return Transformer(114, 3, 113).to(DEVICE), ModularTable(batch_size=batch_size)


def losses(
    model: nn.Module, data: ModularTable, scheduler: WarmupDecay
) -> Iterator[tuple[int, Tensor]]:
    """The bare loop."""
    for step, (tokens, answers) in enumerate(data.train_dataloader(), 1):
        scheduler.optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens.to(DEVICE)).double(), answers.to(DEVICE))
        loss.backward()
        scheduler.optimizer.step()
        scheduler.step()
        yield step, loss.detach()


def compare_steps(
    title: str, steps: int, contenders: dict[str, Callable[[], tuple[float, float]]], alike: int
) -> dict[str, float]:
    """Each contender gives its seconds and last loss. The first `alike` must agree in that."""
    last = {}

    def timed(name: str) -> Seconds:
        seconds, last[name] = contenders[name]()
        return Seconds(seconds / (steps - WARM_UP))

    medians = race(title, {name: partial(timed, name) for name in contenders}, rounds=3)
    first, *others = list(last.values())[:alike]
    assert all(math.isclose(loss, first, rel_tol=1e-3) for loss in others), last
    return medians


def bare(steps: int, *training: object) -> tuple[float, float]:
    stream = losses(*training)
    next(step for step, _ in stream if step == WARM_UP)
    start = now()
    loss = next(loss for step, loss in stream if step == steps)
    return now() - start, float(loss)


def command(steps: int, config: str, *options: str) -> tuple[float, float]:
    length = [f"--trainer.max_steps={steps}", f"--trainer.val_check_interval={steps}"]
    seconds, summary = fit(config, *length, *options, warm_up=WARM_UP)
    return seconds, summary["train/loss"]


def full_batch(steps: int = 52) -> dict[str, float]:
    """In float32, and in bfloat16 too where the hardware has it. Each side is also compiled."""

    def hooked(compiled: bool, bfloat16: bool) -> tuple[float, float]:
        ours, data = begin(0, None)
        model = Hooked(ours, bfloat16)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, BETAS, weight_decay=1, fused=True)
        scheduler = WarmupDecay(optimizer, 0, 0, total_steps=steps)
        return bare(steps, torch.compile(model) if compiled else model, data, scheduler)

    contenders = {}
    for bfloat16, compiled in product(sorted({False, has_bfloat16(DEVICE)}), (False, True)):
        how = ", bfloat16" * bfloat16 + ", compiled" * compiled
        options = ["--trainer.precision=bf16-mixed"] * bfloat16
        options += ["--model.compile=step"] * compiled
        ours = partial(command, steps, "clock-paper", *options)
        contenders |= {
            f"TransformerLens, AdamW{how}": partial(hooked, compiled, bfloat16),
            f"gaugelab fit, AdamW{how}": partial(ours, *ADAMW),
            f"gaugelab fit, DDCAdam{how}": partial(ours, "--model.optimizer=DDCAdam"),
        }
    return compare_steps("A full-batch step, 3,763 pairs", steps, contenders, alike=2)


def overhead(steps: int = 200) -> None:
    def own_loop() -> tuple[float, float]:
        model, data = begin(0, 512)
        gauges = find_gauges(model, model.example_tokens(), logits=True)
        optimizer = DDCAdam(model.parameters(), gauges, lr=1e-2, betas=BETAS, weight_decay=1.5)
        return bare(steps, model, data, WarmupDecay(optimizer, 20, 0.5, total_steps=steps))

    contenders = {"our bare loop": own_loop, "gaugelab fit": partial(command, steps, "clock")}
    compare_steps("A step of `clock`, without callbacks", steps, contenders, alike=2)


def time_to_grok(seeds: int = 10, limit: int = 600) -> None:
    """Each optimizer takes its best recipe from the sweep `race-search`."""
    reached: dict[str, list[float]] = defaultdict(list)
    next_seed = defaultdict(partial(count, 99))  # 99 warms up

    def hooked() -> Seconds:
        ours, data = begin(next(next_seed["TransformerLens"]), 512)
        model, (tokens, answers) = Hooked(ours), (x.to(DEVICE) for x in data.split("val"))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, BETAS, weight_decay=1, fused=True)
        start = now()
        for step, _ in losses(model, data, WarmupDecay(optimizer, 20, 0, total_steps=limit)):
            if step % 20 == 0:
                end = now()
                with torch.inference_mode():
                    found = torch.cat([model(part).argmax(1) for part in tokens.split(1024)])
                if (grokked := (found == answers).float().mean() >= 0.99) or step == limit:
                    break
        reached["TransformerLens"].append(step if grokked else math.inf)
        return Seconds(end - start if grokked else math.inf)

    def ours(name: str, *options: str) -> Seconds:
        seed = f"--seed_everything={next(next_seed[name])}"
        seconds, summary = fit("clock-race", seed, f"--trainer.max_steps={limit}", *options)
        reached[name].append(summary.get("grok/step", math.inf))
        return seconds if "grok/step" in summary else Seconds(math.inf)

    contenders = {
        "TransformerLens, AdamW": hooked,
        "gaugelab fit, AdamW": partial(ours, "AdamW", *ADAMW),
        "gaugelab fit, DDCAdam": partial(ours, "DDCAdam"),
        "gaugelab fit, DDCMuon": partial(ours, "DDCMuon", *MUON),
        "gaugelab fit, Muon": partial(ours, "Muon", *MUON, "--model.gauges=[]"),
    }
    race(f"Time to 99% held out, median of {seeds} seeds", contenders, rounds=seeds)
    print("  median steps:", {name: statistics.median(x[1:]) for name, x in reached.items()})


def whole_command() -> None:
    """From the start of a new process to its last figure."""

    def run(config: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            args = ["-m", "gaugelab.cli", "fit", "-c", config, f"--run_dir={folder}"]
            subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)

    configs = {name: partial(run, name) for name in ("clock-long", "clock")}
    race("`gaugelab fit`, in a process of its own", configs, rounds=0)


if __name__ == "__main__":
    full_batch()
    overhead()
    time_to_grok()
    whole_command()
