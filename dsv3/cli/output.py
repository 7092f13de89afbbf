"""What commands print. Under torchrun only rank 0 speaks."""

import errno
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from dsv3.files import printable


def speaks() -> bool:
    return os.getenv("RANK", "0") == "0"


def prepare_streams() -> None:
    """A stream that was closed, as by `2>&-`, must not leave its descriptor to one of our files."""
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("r+", errors="replace"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every locale has ×, or a user's letters.
        sys.stdout.reconfigure(errors="backslashreplace")


def discard(stream: TextIO) -> None:
    """Sends all further text nowhere. Python would otherwise fail again as it flushes at exit."""
    with suppress(OSError), Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def signal_for(error: OSError) -> int:
    """What a failed write counts as: SIGHUP where the terminal has gone, or else SIGPIPE."""
    return 1 if error.errno == errno.EIO else 13


def say(text: str, *, aside: bool = False) -> None:
    """One line. An aside goes to standard error, which keeps it out of JSON and generated text."""
    if speaks():
        print(printable(text), file=sys.stderr if aside else sys.stdout, flush=True)


def show_warning(
    message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    if category is UserWarning:
        say(f"warning: {message}", aside=True)
    elif speaks():
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))


def print_json(document: Any) -> None:
    """Strict JSON: a number that isn't finite becomes null."""
    if speaks():
        print(json.dumps(_finite(document)), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: int = 1) -> None:
    """Columns from `right` on are aligned to the right. Cells are text, never markup."""
    if not speaks():
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, title in enumerate(header):
        table.add_column(title, justify="right" if position >= right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as drawn:  # On a closed pipe rich would exit with 1, a failed check.
        console.print(table)
    print(drawn.get(), end="", flush=True)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
