"""Reads training data as a stream of records, from a file, a folder, or Python's own manual."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from dsv3.data import parquet
from dsv3.data.messages import COLUMNS, TURNS, Conversation, holds_conversation, parse_conversation
from dsv3.errors import suggestion
from dsv3.files import brief, file_error, parse_json, printable, read_text, text_chunks, text_lines

PASSAGE_CHARACTERS = 2**16
OVERLAP_CHARACTERS = 2**9
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".txt", ".text", ".md", ".rst", *_JSON_SUFFIXES)
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_KEYS = ("text", "prompt", "completion")
_RECORD = re.compile(rf'\s*\{{.{{0,1000}}"({"|".join(_KEYS + TURNS)})"\s*:')
# What `dsv3 train` writes into a run's folder.
_RUN_LOGS = ("metrics.jsonl", "expert_load.jsonl")
_RUN_PARTS = re.compile(r"command\.sh|checkpoints|model|profile|tensorboard|earlier-\d+")


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    overlap: int  # How many characters at its start repeat the passage before. 0 in the first.
    last: bool


class Example(NamedTuple):
    prompt: str
    completion: str


Record = Passage | Example | Conversation
BLANK = Passage("", 0, True)  # A record whose text is empty, or only white space.


def default_text() -> str:
    """The language reference that ships with Python, with each paragraph once.

    Its topics quote one another at length, which would leak training text into the held-out tail.
    """
    from pydoc_data.topics import topics

    paragraphs = (part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def data_files(path: Path) -> list[Path]:
    """The file itself, or a folder's text and JSON files by name, or else its Parquet files."""
    if path.is_file():
        is_text = _suffix(path) not in _JSON_SUFFIXES and not parquet.is_parquet(path)
        if is_text and _RECORD.match(_head(path)):
            message = f"{path} is read as plain text. If it is JSON Lines, end its name in .jsonl."
            warnings.warn(printable(message), stacklevel=2)
        return [path]
    if not path.is_dir():
        raise file_error(path, "this is a pipe or a device. Save the data to a file first.")
    seen, usable = [], []
    is_run, is_model = cache(_is_run), cache(_is_model)
    for file in sorted(path.rglob("*")):
        parts = file.relative_to(path).parts
        if (file.is_dir() and not file.is_symlink()) or any(p.startswith(".") for p in parts):
            continue
        folders = [path.joinpath(*parts[:depth]) for depth in range(len(parts))]
        own = (name in _RUN_LOGS or _RUN_PARTS.fullmatch(name) for name in parts)
        if any(written and is_run(folder) for written, folder in zip(own, folders, strict=True)):
            continue
        seen.append(file)
        wanted = file.stem.lower() not in _ABOUT_THE_DATA
        if wanted and file.is_file() and not any(is_run(f) or is_model(f) for f in folders[1:]):
            usable.append(file)
    found = [file for file in usable if _suffix(file) in _SUFFIXES]
    found = found or [file for file in usable if file.suffix.lower() in parquet.SUFFIXES]
    skipped = [file.relative_to(path).as_posix() for file in sorted(set(seen) - set(found))]
    rule = (
        f"A folder's data files end in {', '.join(_SUFFIXES)}, with or without .gz, and lie "
        "outside the folders of runs and models. Where it has none, its .parquet files are read."
    )
    if not found:
        raise file_error(path, f"no data here. {rule} Name any other file directly.")
    if skipped:
        names = ", ".join(skipped[:3]) + (f" and {len(skipped) - 3} more" if skipped[3:] else "")
        warnings.warn(printable(f"{path}: not training on {names}. {rule}"), stacklevel=2)
    return found


def read_records(path: Path) -> Iterator[Record]:
    if parquet.is_parquet(path):
        records = parquet.parquet_records(path, _KEYS + COLUMNS)
    elif _suffix(path) in _JSON_SUFFIXES:
        records = _json_records(path)
    else:
        yield from _passages(text_chunks(path))
        return
    for place, record in records:
        try:
            parsed = _parse_record(record, f"{path}, {place}")
        except ValueError as error:
            raise file_error(f"{path}, {place}", str(error)) from None
        if not isinstance(parsed, str):
            yield parsed
        else:
            yield from list(_passages(iter([parsed]))) or [BLANK]


def _is_run(folder: Path) -> bool:
    """Whether it has a run's checkpoints or logs. A user's data may bear the same names."""
    for log in filter(Path.is_file, (folder / name for name in _RUN_LOGS)):
        with suppress(OSError), log.open(errors="replace") as file:
            line = file.readline(1000)  # It is empty where a run has just started over.
            if '{"step": '.startswith(line[:9]) and not _RECORD.match(line):
                return True
    return any(folder.glob("checkpoints/step-*/SHA256SUMS"))


def _is_model(folder: Path) -> bool:
    """Whether it is a saved model, or one of a run's checkpoints."""
    weights = chain(folder.glob("*.safetensors"), folder.glob("*.distcp"))
    return (folder / "config.json").is_file() and any(weights)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _head(path: Path) -> str:
    return next(text_chunks(path), "")


def _passages(chunks: Iterator[str]) -> Iterator[Passage]:
    """Splits one document into passages that overlap, so that tokenising takes bounded memory."""
    text, overlap = "", 0
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PASSAGE_CHARACTERS:
            yield Passage(text[start : start + PASSAGE_CHARACTERS], overlap, last=False)
            start, overlap = start + PASSAGE_CHARACTERS - OVERLAP_CHARACTERS, OVERLAP_CHARACTERS
        text = text[start:]
    if text.strip() or overlap:
        yield Passage(text, overlap, last=True)


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record of JSON Lines or of one JSON list, with its place for messages."""
    if re.match(r"\s*\[\s*[{\]]", _head(path)):
        text = read_text(path, fix="Save it as JSON Lines, which has no such limit.")
        for number, record in enumerate(parse_json(text, path), 1):
            yield f"record {number}", record
        return
    for number, line in text_lines(path):
        yield f"line {number}", parse_json(line, path, number)


def _parse_record(record: Any, place: str) -> str | Example | Conversation:
    if not isinstance(record, dict):
        raise ValueError(f'expected an object such as {{"text": "..."}}, not {brief(record)}.')
    # Tables that hold both kinds of record are exported with null in the unused columns.
    if record.get("completion") is not None and "prompt" in record:
        if isinstance(record["prompt"], list) and isinstance(record["completion"], list):
            return parse_conversation(record, place)
        return Example(_string(record, "prompt"), _string(record, "completion"))
    if record.get("text") is None and holds_conversation(record):
        return parse_conversation(record, place)
    if "text" in record:
        return _string(record, "text")
    keys = _KEYS + TURNS
    hints = "".join(suggestion(key.lower(), keys) for key in list(record)[:8] if key not in keys)
    raise ValueError(
        f'a record needs a string in "text", or in both "prompt" and "completion", or a list in '
        f'"messages". '
        f"This one has {brief([key for key in record if record[key] is not None])}.{hints}"
    )


def _string(record: dict[str, Any], key: str) -> str:
    value = record[key]
    if not isinstance(value, str):
        raise ValueError(f'"{key}" must be a string, not {brief(value)}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = brief(value[error.start])
        raise ValueError(f'"{key}" holds {half}, which is half a character. Remove it.') from None
    return value
