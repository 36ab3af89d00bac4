"""CSV files in which users' text stays text."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .files import replacing


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")  # pyright: ignore[reportArgumentType]
        writer = csv.writer(text)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)
        text.detach()


def _inert(field: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading quote; numbers stay numbers."""
    formula = isinstance(field, str) and field.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{field}" if formula and not is_number(field) else field


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
