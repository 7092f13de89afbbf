"""Reads users' text, JSON and TOML. Every error names the file, the line and the cause."""

import codecs
import gzip
import io
import json
import os
import re
import tomllib
import zlib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from dsv3.errors import UsageError

MAX_CHARACTERS = 64 * 2**20  # Of a whole file, or of one line of JSON Lines.
MAX_NESTING = 64
CHUNK_BYTES = 2**20

_LFS_POINTER = b"version https://git-lfs"
_UNICODE = [
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
]
_SAVE_AS_TEXT = (
    "Save the file as UTF-8. If it is an archive, Parquet or compressed other than by gzip, "
    "unpack it or export it as text first."
)
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_TOML_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_NESTING + 1}}}")
# Control characters but tab and newline, overrides of the writing direction, lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Returns `text` with terminal control characters escaped, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def brief(value: object) -> str:
    """Quotes a user's value for a message: escaped, and at most 80 characters long."""
    text = printable(repr(value))
    return text if len(text) <= 80 else text[:77] + "..."


def file_error(path: Path | str, cause: str, line: int | None = None) -> UsageError:
    return UsageError(printable(f"{path}{f', line {line}' if line else ''}: {cause}"))


def line_of(text: str, keys: Iterable[str]) -> int | None:
    """The line on which JSON or TOML `text` sets one of `keys`. Earlier keys are preferred."""
    for key in keys:
        pattern = rf"""(?m)(^|[{{,\[])[ \t]*+(set\.)?["']?{re.escape(key)}["']?\s*[:=.\]]"""
        if match := re.search(pattern, text):
            return text.count("\n", 0, match.start()) + 1
    return None


def user_path(source: Path | str) -> Path:
    """`source` with `~` expanded. Unlike pathlib, it takes `~draft.txt` for a file's name."""
    if source == "":  # pathlib would take it for the working folder.
        raise UsageError(
            "'' is no file or folder: the path is empty. For the working folder, use '.'."
        )
    return Path(os.path.expanduser(source))  # noqa: PTH111


def path_suggestion(missing: Path) -> str:
    """A sentence that offers the nearest name in the same folder, or nothing."""
    try:
        beside = {path.name.lower(): path for path in missing.parent.iterdir()}
    except OSError:
        return ""
    nearest = get_close_matches(missing.name.lower(), beside, n=1)
    return f" Did you mean {beside[nearest[0]]}?" if nearest else ""


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise file_error(path, "this is a git-lfs pointer, not the file. Run `git lfs pull`.")


def text_chunks(path: Path) -> Iterator[str]:
    """The text of a file in pieces of bounded size, unzipped, with `\\n` for every line end."""
    decoder, newlines, line = None, io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for data in _byte_chunks(path):
            if decoder is None:
                refuse_lfs_pointer(path, data)
                decoder = codecs.getincrementaldecoder(_encoding(data))()
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise file_error(path, f"a NUL byte, so this is not text. {_SAVE_AS_TEXT}", line)
            line += text.count("\n")
            if text:
                yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "ignore")
        line += newlines.decode(before, final=True).count("\n")
        cause = f"byte {error.object[error.start]:#04x} is not {error.encoding.upper()} text."
        fix = _SAVE_AS_TEXT
        if not data:
            fix = "It looks cut off: copy or download it again, or else save it as UTF-8."
        raise file_error(path, f"{cause} {fix}", line) from None


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line that is not blank."""
    number, rest = 0, ""
    for chunk in text_chunks(path):
        *ended, begun = chunk.split("\n")
        for part in ended:
            number, line, rest = number + 1, rest + part, ""
            if line.strip():
                yield number, line
        rest += begun
        if len(rest) > MAX_CHARACTERS:
            cause = f"longer than the limit of {MAX_CHARACTERS:,} characters. Split it."
            raise file_error(path, cause, number + 1)
    if rest.strip():
        yield number + 1, rest


def read_text(
    path: Path | str, limit: int = MAX_CHARACTERS, fix: str = "Is it the right file?"
) -> str:
    chunks, size = [], 0
    for chunk in text_chunks(user_path(path)):
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise file_error(path, f"over the limit of {limit:,} characters. {fix}")
    return "".join(chunks)


def read_json(path: Path | str) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path | str, line: int | None = None) -> Any:
    """Parses `text`, which is the whole of the file `path` or, if given, its line `line`."""
    if not text.strip():
        raise file_error(path, "the file is empty, where JSON was expected.", line)
    try:
        # Files that were joined with `cat` keep their byte-order marks.
        value = _JSON.decode(text.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        cause = f"not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})."
        raise file_error(path, cause + _json_hint(error), line or error.lineno) from None
    except RecursionError:
        raise _too_deep(path, line) from None
    except KeyError as error:
        cause = f"the key {brief(error.args[0])} has two different values. Keep one."
        twice = text.count(f'"{error.args[0]}"') == 2  # Else another object may have it too.
        raise file_error(path, cause, line or line_of(text, error.args * twice)) from None
    except ValueError:
        raise file_error(path, "a number has thousands of digits.", line) from None
    return _shallow(value, path, line)


def parse_toml(text: str, path: Path | str) -> dict[str, Any]:
    if deep := _DEEP_TOML_KEY.search(text):  # tomllib's memory is quadratic in a key's parts.
        raise _too_deep(path, text.count("\n", 0, deep.start()) + 1)
    try:
        value = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(path, None) from None
    except ValueError as error:
        # The line is quoted, since its fault may be invisible: a no-break space, say.
        place = re.search(r"at line (\d+), column \d+\)$", str(error))
        quoted = " in " + brief(text.split("\n")[int(place[1]) - 1]) if place else ""
        raise file_error(path, f"not valid TOML: {error}{quoted}.") from None
    return _shallow(value, path, None)


def _byte_chunks(path: Path) -> Iterator[bytes]:
    """The file's bytes, unzipped whatever its name is. The last chunk is empty."""
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while data := source.read(CHUNK_BYTES):
                yield data
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = f"the gzip data is damaged or cut off ({error}). Copy or download it again."
        raise file_error(path, cause) from None
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}.") from None
    yield b""


def _encoding(head: bytes) -> str:
    """The Unicode encoding of a file that starts with `head`. Decoding then checks every byte."""
    import chardet  # Imported late, so that all that reads no file runs on a host without it.

    found = chardet.detect(
        head, max_bytes=2048, include_encodings=_UNICODE, no_match_encoding="utf-8"
    )
    # It names none for binary data, nor for a few ASCII characters in UTF-16.
    return found["encoding"] or (json.detect_encoding(head) if head.isascii() else "utf-8")


def _json_hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if before in ("{", "[") and not after:
        return " In JSON Lines, each record must be on one line."
    if not after or error.msg.startswith("Unterminated"):
        return " It looks cut off: copy or download it again."
    if after.startswith(("//", "/*", "#", "```")):
        return " JSON has no comments or code fences: remove it."
    if not before and after.startswith("<"):
        return " It looks like a web page: download the raw file."
    if before.endswith(",") and after.startswith(("}", "]")):
        return " Remove the comma before the bracket."
    return ""


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise KeyError(key)
    return result


_JSON = json.JSONDecoder(object_pairs_hook=_without_conflicts)


def _shallow(value: Any, path: Path | str, line: int | None) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        ]
        if not groups:
            return value
        level = [item for group in groups for item in group]
    raise _too_deep(path, line)


def _too_deep(path: Path | str, line: int | None) -> UsageError:
    return file_error(path, f"nested deeper than the limit of {MAX_NESTING} levels.", line)
