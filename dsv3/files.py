"""Opens users' text, however it was saved. Every error names the file, the line and the cause."""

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
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# How the files begin that are commonly given in place of text.
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as UTF-8 text",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    rb"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    rb"BZh\d1AY&SY": "compressed with bzip2. Unpack it, or use gzip",
    rb"PAR1\x15": "Parquet. Export it as JSON Lines",
    rb"\x93NUMPY": "a NumPy array. Token ids are mapped: keep them unzipped, in a .npy",
}
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_TOML_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_NESTING + 1}}}")
# Control characters but tab and newline, overrides of the writing direction, lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with the characters that would command a terminal spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def brief(value: object) -> str:
    """A user's value as a message quotes it: escaped, and short."""
    text = printable(repr(value))
    return text if len(text) <= 80 else text[:77] + "..."


def file_error(path: Path | str, cause: str, line: int | None = None) -> UsageError:
    return UsageError(printable(f"{path}{f', line {line}' if line else ''}: {cause}"))


def line_of(text: str, keys: Iterable[str]) -> int | None:
    """Where JSON or TOML `text` sets the first of `keys` that it has. Parsers don't keep that."""
    for key in keys:
        pattern = rf"""(?m)(^|[{{,\[])[ \t]*+(set\.)?["']?{re.escape(key)}["']?\s*[:=.\]]"""
        if match := re.search(pattern, text):
            return text.count("\n", 0, match.start()) + 1
    return None


def user_path(source: Path | str) -> Path:
    """`source` with `~` expanded. Unlike pathlib, it takes `~draft.txt` for a file's name."""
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
                _refuse_other_formats(path, data)
                decoder = codecs.getincrementaldecoder(_encoding(data))()
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise file_error(path, "a NUL byte: this is not text. Save it as UTF-8.", line)
            line += text.count("\n")
            if text:
                yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "ignore")
        line += newlines.decode(before, final=True).count("\n")
        cause = f"byte {error.object[error.start]:#04x} is not {error.encoding.upper()} text."
        fix = "Save the file as UTF-8."
        if not data:
            fix = "It looks cut off: copy or download it again, or else save it as UTF-8."
        raise file_error(path, f"{cause} {fix}", line) from None


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, after its number."""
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
    """The value of `text`, which is all of the file `path` or else its line `line`."""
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


def _refuse_other_formats(path: Path, head: bytes) -> None:
    refuse_lfs_pointer(path, head)
    for start, what in _NOT_TEXT.items():
        if re.match(start, head):
            raise file_error(path, f"this is not text but {what}.")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of every ASCII character.
    even, odd = head[:512:2], head[1:512:2]
    if 0 not in even and 2 * odd.count(0) > len(odd):
        return "utf-16-le"
    if 0 not in odd and 2 * even.count(0) > len(even):
        return "utf-16-be"
    return "utf-8-sig"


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
