"""The command's output: labelled lines of its own, and none of the libraries' noise."""

import logging
import re
import warnings

# Lightning's banners and tips, and warnings about things that no user of ours can change.
_NOISE = (
    "All distributed processes registered",
    "GPU available",
    "Initializing distributed",
    "LOCAL_RANK",
    "Loaded model weights",
    "Restored all states",
    "Restoring states",
    "Seed set to",
    "TPU available",
    "Tip:",
    "Trainer.fit` stopped",
    "that has Tensor Cores",
    "was configured so 1 batch will be used",
    "`weights_only` was not set",
)
_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"(?s).*(instantiate_classes|add_instantiator|skip_none|JSONARGPARSE_DEPRECATION_WARNINGS)",
    r"\s*Changing class_path from",
    r"Be aware that when using `ckpt_path`, callbacks",
    r"Checkpoint directory .* exists and is not empty",
)


def quieten() -> None:
    """Keep a healthy run's output to what concerns it."""
    for package in ("lightning", "lightning.pytorch", "lightning.fabric"):
        for handler in logging.getLogger(package).handlers:
            handler.addFilter(_is_news)
    for pattern in _WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def shorten_warnings() -> None:
    """Print a warning's message alone: a user of the command has no use for its source line."""
    warnings.formatwarning = lambda message, *_, **__: f"{'warning':>10}  {message}\n"


def _is_news(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not any(text in record.getMessage() for text in _NOISE)


def say(label: str, text: str) -> None:
    print(f"{label:>10}  {text}", flush=True)


def printable(text: str) -> str:
    """`text` without what a terminal would obey, or could not encode."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
