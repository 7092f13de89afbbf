"""Reading a run's logs, which may still be growing."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsv3.errors import UsageError
from dsv3.files import file_error, parse_json, text_lines, user_path


def log_in(run: Path, name: str) -> Path:
    """`run` is the run's folder, or the log itself."""
    run = user_path(run)
    if run.is_dir() and not (run / name).exists():
        raise file_error(run, f"there is no {name} here. Give the --out of a run that has it.")
    return run / name if run.is_dir() else run


def rows_of(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and row. The last line may be half written."""
    torn, count = None, 0
    for number, line in text_lines(path):
        if torn:
            raise torn
        try:
            row = parse_json(line, path, number)
        except UsageError as error:
            torn = error
            continue
        if not isinstance(row, dict) or not is_number(row.get("step")):
            raise file_error(path, "there is no step: this is not a log of `train`.", number)
        count += 1
        yield number, row
    if not count:
        raise torn or file_error(path, "no step has been logged yet.")
    if torn:
        warnings.warn(f"{path}: the last line is cut off, and left out.", stacklevel=1)


def is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**63)
