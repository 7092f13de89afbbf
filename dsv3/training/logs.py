"""What a run notes as it goes, as JSON Lines: every step's metrics, and samples of expert load."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsv3.checkpoint.resume.manager import after_a_full_disk
from dsv3.checkpoint.resume.step_folder import Position, write_durably
from dsv3.files import file_error

METRICS, EXPERT_LOAD = "metrics.jsonl", "expert_load.jsonl"
LOAD_SAMPLES = 200  # In a run. One of V3's has 15,104 numbers, too many for every step.


def samples_load(step: int, steps: int) -> bool:
    return step in (1, steps) or step % -(-steps // LOAD_SAMPLES) == 0


def record(path: Path, row: dict[str, Any], durably: bool = False) -> None:
    """Before a checkpoint the metrics must be on disk: no later run will write them again."""
    with writing(path):
        if durably:
            write_durably(path, _line(row), "ab")
        else:
            with path.open("ab") as file:
                file.write(_line(row))


def rewind(out: Path, position: Position | None) -> None:
    """Leaves each step up to `position` once, and drops the rest, a torn line too."""
    last = position.step if position else 0
    _rewind(out / METRICS, last, {last: _line(position.metrics)} if position else {})
    _rewind(out / EXPERT_LOAD, last, {})


def _rewind(path: Path, last: int, known: dict[int, bytes]) -> None:
    with writing(path):
        old, lines = path.read_bytes() if path.exists() else b"", {}
        for line in old.splitlines():
            with suppress(ValueError, LookupError, TypeError):
                if (row := json.loads(line))["step"] <= last:
                    lines[row["step"]] = _line(row)
        new = b"".join((lines | known).values())
        if new != old:
            write_durably(draft := path.with_name(f".{path.name}"), new)
            draft.replace(path)


def _line(row: dict[str, Any]) -> bytes:
    """JSON has no NaN or infinity, so such a number is left out."""
    kept = {k: v for k, v in row.items() if not isinstance(v, float) or math.isfinite(v)}
    return json.dumps(kept).encode() + b"\n"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = after_a_full_disk(path.parent)
        raise file_error(path, f"cannot be written: {error.strerror}. {fix}") from None
