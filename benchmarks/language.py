"""Tokenising beside `datasets.map`, and `hf-lm` beside Hugging Face's `Trainer`.

The folder `GAUGELAB_DATA` holds `text/tinyshakespeare.txt`.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from fitting import fit
from timing import DEVICE, Seconds, now, race

from gaugelab.datamodules import TextFile

TEXT = Path(os.environ.get("GAUGELAB_DATA", "data"), "text/tinyshakespeare.txt")
NAME, CONTEXT, BATCH = "distilbert/distilgpt2", 128, 8
WARM_UP, STEPS = 1, 11  # the timed steps include one refresh


def tokenising(megabytes: int = 20) -> None:
    """The peer maps paragraphs, so its ids differ from the whole text's where those meet."""
    counts = {}
    with tempfile.TemporaryDirectory() as scratch:
        path, text = Path(scratch, "text.txt"), TEXT.read_text("utf-8")
        path.write_text(text * round(megabytes * 1e6 / len(text)), "utf-8")
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

        def mapped(processes: int | None) -> None:
            with tempfile.TemporaryDirectory() as cache:
                read = datasets.Dataset.from_text(str(path), sample_by="paragraph", cache_dir=cache)
                ids = read.map(
                    lambda rows: tokenizer(rows["text"], return_attention_mask=False),
                    batched=True,
                    num_proc=processes,
                    remove_columns="text",
                )
                counts["peer"] = sum(len(chunk.flatten()) for chunk in ids.data["input_ids"].chunks)
            os.putenv("TOKENIZERS_PARALLELISM", "true")  # several processes leave it off for good

        def ours() -> None:
            with tempfile.TemporaryDirectory() as cache:
                data = TextFile(str(path), tokenizer=NAME, cache_dir=cache)
                data.prepare_data()
                counts["ours"] = sum(ids.stat().st_size for ids in Path(cache).glob("*.ids")) // 2

        contenders = {
            "datasets.map": partial(mapped, None),
            "datasets.map, a process a core": partial(mapped, torch.get_num_threads()),
            "TextFile": ours,
        }
        race(f"Tokenising {megabytes} MB", contenders, rounds=1)
    assert 0.9 < counts["peer"] / counts["ours"] <= 1, counts


class TrainerStopwatch(transformers.TrainerCallback):
    start = end = 0.0

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.end = now()
        if state.global_step == WARM_UP:
            self.start = self.end


def training() -> None:
    def trainer() -> Seconds:
        data = TextFile(str(TEXT), context=CONTEXT, tokenizer=NAME)
        windows = data.batch("train", torch.arange(STEPS * BATCH))[0]
        with tempfile.TemporaryDirectory() as scratch:
            arguments = transformers.TrainingArguments(
                scratch,
                per_device_train_batch_size=BATCH,
                max_steps=STEPS,
                learning_rate=1e-4,
                optim="adamw_torch_fused",
                bf16=DEVICE.type == "cuda",
                dataloader_pin_memory=DEVICE.type == "cuda",
                save_strategy="no",
                disable_tqdm=True,
            )
            transformers.Trainer(
                transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False),
                arguments,
                train_dataset=[{"input_ids": window, "labels": window} for window in windows],
                callbacks=[watch := TrainerStopwatch()],
            ).train()
        return Seconds((watch.end - watch.start) / (STEPS - WARM_UP))

    def ours(*options: str) -> Seconds:
        settings = [f"--model.name={NAME}", f"--data.path={TEXT}", "--data.val_windows=1"]
        settings += [f"--trainer.max_steps={STEPS}", "--figures=false"]
        return Seconds(fit("hf-lm", *settings, *options, warm_up=WARM_UP)[0] / (STEPS - WARM_UP))

    adamw = ["--model.optimizer=torch.optim.AdamW", "--model.optimizer.fused=true"]
    contenders = {
        "Trainer, fused AdamW": trainer,
        "gaugelab fit, fused AdamW": partial(ours, *adamw),
        "gaugelab fit, DDCAdam": ours,
    }
    race(f"A step of distilgpt2 on {BATCH * CONTEXT:,} tokens", contenders, rounds=1)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    tokenising()
    training()
