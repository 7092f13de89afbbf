"""Tokenises text once, as a stream, into files in the user's cache folder that every rank maps."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock
from rich.console import Console

from dsv3.data.corpus import Example, Passage, data_files, read_records
from dsv3.data.tokenizer import Tokenizer, common_length
from dsv3.files import file_error

_FORMAT = 3  # Part of every entry's name: raise it when the same text would give other files.
_BATCH_CHARACTERS = 2**19
_CHECKSUM = "checksum"


class Tokens(NamedTuple):
    stream: np.ndarray  # All plain text, end to end.
    examples: np.ndarray  # All prompts and completions, end to end.
    bounds: np.ndarray  # [examples, 3]: where each starts, where its completion starts, its end.
    largest: int


def tokenise(path: Path, tokenizer: Tokenizer) -> Tokens:
    files = data_files(path)
    dtype = np.min_scalar_type(max(tokenizer.vocab_size - 1, 0))

    def build(entry: Path) -> None:
        records = (record for file in files for record in read_records(file))
        _write_tokens(records, tokenizer, dtype, entry)

    with cached(path, files, tokenizer.fingerprint(), build) as entry:
        return Tokens(
            _map(entry / "stream", dtype),
            _map(entry / "examples", dtype),
            _map(entry / "bounds", np.dtype(np.int64)).reshape(-1, 3),
            int((entry / "largest").read_text()),
        )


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


def _map(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


class _Writer:
    def __init__(self, file: BinaryIO, dtype: np.dtype) -> None:
        self.file, self.dtype = file, dtype
        self.length, self.largest = 0, 0
        self.pending: list[np.ndarray] = []

    def add(self, *parts: np.ndarray | list[int]) -> int:
        """Appends the parts, and returns the length so far."""
        for part in parts:
            if len(part):
                self.pending.append(np.asarray(part))
                self.length += len(part)
        return self.length

    def flush(self) -> None:
        if self.pending:
            values = np.concatenate(self.pending, dtype=self.dtype, casting="unsafe")
            self.largest = max(self.largest, int(values.max()))
            self.file.write(values.data)
            self.pending.clear()


class _Document:
    """Joins the ids of overlapping passages into those that the whole text would have.

    A tokenizer treats the two ends of a text specially: it may mark the start of a word, and it
    can't merge across a cut. So passages are joined inside their overlap, where they agree.
    """

    def __init__(self, tokenizer: Tokenizer, text: str, ids: np.ndarray) -> None:
        self.tokenizer = tokenizer
        self.text, self.ids, self.done = text, ids, 0  # The last passage, and its ids given out.

    def add(self, passage: Passage, overlap: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Takes the next passage, with its ids and its overlap's. Returns those now settled."""
        held, agreed = self.rest(), common_length(overlap, ids)
        redone = len(overlap) - agreed + 1  # From the last id on which all three agree.
        if common_length(overlap[::-1], held[::-1]) < redone:
            # As in a long run of digits, the tokens depend on text before the overlap.
            self.text += passage.text[passage.overlap :]
            self.ids = self.tokenizer.encode_plain([self.text])[0]
            return held[:0]
        self.text, self.ids, self.done = passage.text, ids, agreed - 1
        return held[:-redone]

    def rest(self) -> np.ndarray:
        return self.ids[self.done :]


def _write_tokens(
    records: Iterable[Passage | Example], tokenizer: Tokenizer, dtype: np.dtype, entry: Path
) -> None:
    if tokenizer.eos_id is None:
        records = map(_with_newline, records)
    with (
        (entry / "stream").open("wb") as stream_file,
        (entry / "examples").open("wb") as examples_file,
        (entry / "bounds").open("wb") as bounds_file,
        Console(stderr=True).status("Tokenising") as status,
    ):
        stream, examples = _Writer(stream_file, dtype), _Writer(examples_file, dtype)
        bounds = _Writer(bounds_file, np.dtype(np.int64))
        for batch in _batches(records):
            encoded = iter(tokenizer.encode_plain([t for record in batch for t in _texts(record)]))
            for record in batch:
                head, ids = next(encoded), next(encoded)
                if isinstance(record, Example):
                    split = tokenizer.prompt_length(*_texts(record), head, ids)
                    start = examples.length
                    middle = examples.add(tokenizer.opening(ids), ids[:split])
                    end = examples.add(ids[split:], _closing(ids[split:], tokenizer))
                    bounds.add([start, middle, end])
                    continue
                if not record.overlap:
                    document = _Document(tokenizer, record.text, ids)
                    stream.add(tokenizer.opening(ids))
                else:
                    stream.add(document.add(record, head, ids))
                if record.last:
                    stream.add(document.rest(), _closing(document.ids, tokenizer))
            for writer in (stream, examples, bounds):
                writer.flush()
            status.update(f"Tokenising: {stream.length + examples.length:,} tokens")
        for file in (stream_file, examples_file, bounds_file):
            file.flush()
            os.fsync(file.fileno())
    (entry / "largest").write_text(str(max(stream.largest, examples.largest)))


def _closing(ids: np.ndarray, tokenizer: Tokenizer) -> list[int]:
    end = tokenizer.eos_id
    return [] if end is None or (len(ids) and ids[-1] == end) else [end]


def _with_newline(record: Passage | Example) -> Passage | Example:
    """Without an end token, a document's last word would run into the next document."""
    if isinstance(record, Passage) and record.last and not record.text.endswith("\n"):
        return record._replace(text=record.text + "\n")
    return record


def _texts(record: Passage | Example) -> tuple[str, str]:
    """The start of the record's text, which is its prompt or its overlap, and all of it."""
    if isinstance(record, Example):
        return record.prompt, record.prompt + record.completion
    return record.text[: record.overlap], record.text


def _batches(records: Iterable[Passage | Example]) -> Iterator[list[Passage | Example]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += 64 + sum(map(len, _texts(record)))  # Empty records take memory too.
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
