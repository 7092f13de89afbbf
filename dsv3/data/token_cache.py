"""Tokenises text once, as a stream, into files in the user's cache folder that every rank maps."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from dsv3.data.chat_template import ChatTemplate
from dsv3.data.corpus import data_files, read_records
from dsv3.data.token_writer import SUMMARY, array_types, write_tokens
from dsv3.data.tokenizer import Tokenizer
from dsv3.files import file_error

_FORMAT = 5  # Part of every entry's name: raise it when the same text would give other files.
_CHECKSUM = "checksum"


class Tokens(NamedTuple):
    stream: np.ndarray  # All plain text, end to end.
    documents: np.ndarray  # [documents, 3]: where each starts, the same again, and its end.
    examples: np.ndarray  # All prompts and completions, end to end.
    bounds: np.ndarray  # [examples, 3]: where each starts, where its completion starts, its end.
    chats: np.ndarray  # All sequences of all conversations, end to end.
    scored: np.ndarray  # For each token of `chats`, whether it is scored.
    chat_bounds: np.ndarray  # [sequences, 3]: its start, its conversation's number, its end.
    # The `largest` id. The tokens in the `longest` example or chat, and the `longest_document`.
    # Counts of `records`, of `unscored` ones and of scored `conversations`, with `notes` on those.
    summary: dict[str, Any]


def tokenise(path: Path, tokenizer: Tokenizer, template: ChatTemplate | None = None) -> Tokens:
    files = data_files(path)

    def build(entry: Path) -> None:
        records = (record for file in files for record in read_records(file))
        write_tokens(records, tokenizer, template, entry)

    variant = tokenizer.fingerprint() + (template.fingerprint() if template else "")
    with cached(path, files, variant, build) as entry:
        arrays = {name: mapped(entry / name, kind) for name, kind in array_types(tokenizer).items()}
        for name in "documents", "bounds", "chat_bounds":
            arrays[name] = arrays[name].reshape(-1, 3)
        return Tokens(**arrays, summary=json.loads((entry / SUMMARY).read_text()))


def mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    """An array of an entry. An empty one has no file."""
    filled = path.exists() and path.stat().st_size
    return np.memmap(path, dtype, "r") if filled else np.empty(0, dtype)


@contextmanager
def cached(
    source: Path, files: list[Path], variant: str, build: Callable[[Path], None]
) -> Iterator[Path]:
    """Locks and yields the cache folder for the present state of `files`. `build` fills it.

    The first process to ask builds it and the rest wait. It appears only once it is whole, and
    replaces the entry for any earlier state of the same source. A damaged one is built again.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dsv3" / "tokens"
    home = root / _digest([str(source.resolve()), variant])
    entry = home / _digest([_FORMAT, *map(_state, files)])
    try:
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
        whole = _is_whole(entry)  # Before the lock, so that all ranks read it at the same time.
        with FileLock(home.with_suffix(".lock")):
            if not (entry.exists() if whole else _is_whole(entry)):
                shutil.rmtree(home, ignore_errors=True)
                partial = home / f"partial-{os.getpid()}"
                partial.mkdir(parents=True)
                try:
                    build(partial)
                    (partial / _CHECKSUM).write_bytes(_checksum(partial))
                    partial.rename(entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
            yield entry
    except OSError as error:
        cause = f"cannot keep tokens here ({error.strerror or error})."
        raise file_error(root, f"{cause} Set XDG_CACHE_HOME to a folder with room.") from None


def _is_whole(entry: Path) -> bool:
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _checksum(entry: Path) -> bytes:
    """Of the name and every byte of each file."""
    sums = {}
    for path in sorted(set(entry.glob("[!.]*")) - {entry / _CHECKSUM}):
        with path.open("rb") as file:
            sums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return _digest(sums).encode()


def _state(file: Path) -> list[object]:
    status = file.stat()  # The change time catches an edit that keeps both size and date.
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
