"""The folder that a run writes into."""

import json
import time
from itertools import count
from pathlib import Path
from typing import Any

from dsv3.files import file_error

METRICS = "metrics.jsonl"


def check(out: Path | None) -> None:
    if out and out.exists() and not out.is_dir():
        raise file_error(out, "this is a file; give --out a folder.")
    if out and any((out / name).exists() for name in (METRICS, "model", "checkpoints")):
        raise file_error(out, "this folder already holds a run; choose another --out.")


def create(out: Path | None) -> Path:
    """`out`, or else a new folder named for the time."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        folder = out or Path("runs", stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir(parents=True, exist_ok=bool(out))
        except OSError as error:
            if out or not folder.is_dir():
                raise file_error(folder, f"{error.strerror}; choose another --out.") from None
        else:
            break
    return folder


def record(out: Path, metrics: dict[str, Any]) -> None:
    with (out / METRICS).open("a") as file:
        print(json.dumps(metrics), file=file)
