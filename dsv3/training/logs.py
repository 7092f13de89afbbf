"""What a run notes as it goes, as JSON Lines: every step's metrics, and samples of expert load."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsv3.checkpoint.resume.step_folder import Position, write_durably
from dsv3.files import file_error

METRICS, EXPERT_LOAD = "metrics.jsonl", "expert_load.jsonl"
LOAD_SAMPLES = 200  # In a run. One of V3's has 15,104 numbers, too many for every step.


def samples_load(step: int, steps: int) -> bool:
    return step in (1, steps) or step % -(-steps // LOAD_SAMPLES) == 0


def record(path: Path, row: dict[str, Any], durably: bool = False) -> None:
    """Before a checkpoint the metrics must be on disk: no later run will write them again."""
    with _writing(path):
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
    with _writing(path):
        old, lines = path.read_bytes() if path.exists() else b"", {}
        for line in old.splitlines():
            with suppress(ValueError, LookupError, TypeError):
                if (step := json.loads(line)["step"]) <= last:
                    lines[step] = line + b"\n"
        new = b"".join((lines | known).values())
        if new != old:
            write_durably(draft := path.with_name(f".{path.name}"), new)
            draft.replace(path)


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Make room or lift the limit; then --resume goes on from the newest checkpoint."
        raise file_error(path, f"cannot be written: {error.strerror}. {fix}") from None
