import codecs
import gzip
import json
import lzma
import sys
import warnings
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import huggingface_hub
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsv3 import files
from dsv3.errors import UsageError
from dsv3.files import parse_toml, printable, read_json, read_text, text_lines
from dsv3.hub import locate

reuses_tmp_path = settings(
    max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my données"


def read_toml(path):
    return parse_toml(read_text(path), path)


class Saving(NamedTuple):
    """A way to save a file, and the size of the pieces in which it is then read."""

    encoding: str
    newline: str
    zipped: bool
    chunk: int

    @contextmanager
    def of(self, text, path):
        data = ("\ufeff" + text.replace("\n", self.newline)).encode(self.encoding, "surrogatepass")
        path.write_bytes(gzip.compress(data, mtime=0) if self.zipped else data)
        with patch.object(files, "CHUNK_BYTES", self.chunk):
            yield path


savings = st.builds(
    Saving,
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.sampled_from([4, 8, 12]),  # As the real size, these hold whole units of UTF-32.
)
characters = st.characters(codec="utf-8", exclude_characters="\0\r")
# Joined, since st.text would merge the two alphabets and seldom draw a newline.
texts = st.lists(st.just("\n") | st.sampled_from(" é\u2028🙂") | characters).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def damaged(sample):
    """`sample` with a stretch of it replaced by other bytes. Pure noise would stop at byte one."""
    places = st.sampled_from(range(len(sample) + 1))
    noise = st.binary(max_size=4) | st.text('-.,;="[]{}\n 019e', max_size=4).map(str.encode)
    return st.builds(
        lambda start, lost, new: sample[:start] + new + sample[start + lost :],
        places,
        st.integers(0, 3) | places,
        noise,
    )


def value_or_usage_error(read, path, data):
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            return read(path)
    except UsageError as error:
        assert path.name in str(error) and printable(error) == str(error)
        return None


@reuses_tmp_path
@given(texts, savings)
def test_text_is_the_same_in_every_encoding_and_at_every_chunk_boundary(path, text, saving):
    with saving.of(text, path):
        assert read_text(path) == text
        numbered = enumerate(text.split("\n"), 1)
        assert list(text_lines(path)) == [(n, line) for n, line in numbered if line.strip()]


@reuses_tmp_path
@given(json_values, savings)
def test_json_is_the_same_however_it_was_saved(path, value, saving):
    with saving.of(f"\n{json.dumps(value, indent=1, ensure_ascii=False)}\n\n", path):
        assert read_json(path) == value


@reuses_tmp_path
@given(texts, savings)
def test_a_broken_character_is_reported_on_its_line(path, text, saving):
    text = "The encoding shows here. " + text
    line = text.count("\n") + 2
    with saving.of(text + "\n\udc00 rest", path), pytest.raises(UsageError, match=f"line {line}:"):
        read_text(path)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_recognised(path, encoding):
    path.write_bytes('lr = 0.1\r\n\r\nout = "é"'.encode(encoding))
    assert read_toml(path) == {"lr": 0.1, "out": "é"}


@pytest.mark.parametrize("text", ["{}", "tp=2", "\x1b[1mA\x1b[0m\n" * 50])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_short_or_coloured_utf16_needs_no_mark(path, text, encoding):
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize("start", ["“", "🙂", "深度求索", "Привет"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_without_a_mark_may_start_with_any_character(path, start, encoding):
    path.write_bytes(f"{start} and then some English.\n".encode(encoding))
    assert read_text(path) == f"{start} and then some English.\n"


@reuses_tmp_path
@given(texts, st.integers(2040, 2048))
def test_utf8_without_a_mark_is_never_taken_for_another_encoding(path, text, padding):
    for whole in "é" + text, "a" * padding + text:  # The detector's sample may end in a character.
        path.write_bytes(whole.encode())
        assert read_text(path) == whole


def test_lines_keep_their_numbers_and_split_only_at_newlines(path):
    path.write_bytes("a\r\n \r\nb\u2028c\x0c\nd".encode())
    assert list(text_lines(path)) == [(1, "a"), (3, "b\u2028c\x0c"), (4, "d")]


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (read_json, b"", "empty"),
        (read_json, b'{\n"a": 1,\n"b": [1', "line 3.*cut off"),
        (read_json, b"{\n'a': 1}", "line 2.*column 1"),
        (read_json, b'{\n"a": 1, "a": 2}', "line 2.*'a' has two different values"),
        (read_json, b'{"a": 1,\n}', "comma"),
        (read_json, b"// mine\n{}", "no comments"),
        (read_json, b"[" * 65 + b"]" * 65, "nested deeper"),
        (read_json, b"[" * 100_000, "nested deeper"),
        (read_json, b"9" * 5000, "digits"),
        (read_json, b"<!DOCTYPE html>", "web page"),
        (read_toml, b"a = 1\nb = \n", "line 2"),
        (read_toml, "a = 1\nb =\xa02".encode(), r"line 2.*b =\\xa02"),
        (read_toml, b"\na" + b".a" * 100 + b" = 1", "line 2.*nested deeper"),
        (read_toml, b"\n" + b'"a b".' * 100 + b"a = 1", "line 2.*nested deeper"),
        (read_text, "a\ncafé".encode()[:-1], "line 2.*cut off"),
        (read_text, lzma.compress(b"text"), "compressed other than by gzip"),
        (read_text, gzip.compress(b"\x93NUMPY\1\0", mtime=0), "unpack it"),
        (read_text, b"PK\x03\x04\n\0\0\0", "archive"),
        (read_toml, b"a = " + b"[" * 5000, "nested deeper"),
        (read_text, b"version https://git-lfs.github.com/spec/v1\noid", "git lfs pull"),
        (read_text, b"a\nb\ncaf\xe9 au lait", "line 3.*0xe9.*UTF-8"),
        (read_text, codecs.BOM_UTF16_LE + b"a\0\n\0b", "line 2"),
        (read_text, b"ab\n\0\0\0 cd", "line 2.*not text"),
        (read_text, gzip.compress(b"some text" * 99, mtime=0)[:-12], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(path, read, content, cause):
    path.write_bytes(content)
    with pytest.raises(UsageError, match=f"my données.*{cause}"):
        read(path)


def test_size_limits_hold_after_unzipping(path, monkeypatch):
    path.write_bytes(gzip.compress(b"x" * 2000, mtime=0))
    with pytest.raises(UsageError, match="limit of 1,000"):
        read_text(path, limit=1000)
    monkeypatch.setattr(files, "MAX_CHARACTERS", 1000)
    with pytest.raises(UsageError, match=r"line 1.*limit of 1,000"):
        list(text_lines(path))


@reuses_tmp_path
@given(
    st.binary()
    | damaged('{"a": [1, 2.5e3, "é"], "b": {"a": null}}'.encode("utf-16"))
    | damaged(gzip.compress(b'a = [1, "x"]\n[b]\nc.d = 1979-05-27\n', mtime=0))
    | damaged(b'a = [1, "x"]\n[b]\nc.d = 1979-05-27\n')
)
def test_any_bytes_give_a_value_or_a_usage_error(path, data):
    for read in (read_text, read_json, read_toml):
        value_or_usage_error(read, path, data)


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~draft.json").write_text("1")
    assert read_json("~/~draft.json") == read_json(locate("~draft.json", [])) == 1


def test_terminal_escapes_are_spelt_out_and_text_is_kept():
    assert printable("\x1b[2J\r\x9b\u202e\udce9") == r"\x1b[2J\r\x9b\u202e\udce9"
    assert printable("é 世界\t🙂\n") == "é 世界\t🙂\n"


def test_only_a_hub_name_starts_a_download(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: asked.append(name) or tmp_path
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "model").mkdir(parents=True)
    with pytest.raises(UsageError, match="Did you mean runs/model"):
        locate("runs/modle", [])
    for slip in ("configs/v3.json", "./a/b", "a/b/c", ""):
        with pytest.raises(UsageError, match="no file or folder"):
            locate(slip, [])
    assert locate("owner/model", []) == tmp_path and asked == ["owner/model"]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UsageError, match=r"dsv3\[hub\]"):
        locate("owner/model", [])


def test_full_stops_in_a_toml_string_are_no_nesting(tmp_path):
    text = "count " + ". ".join(map(str, range(70)))
    (tmp_path / "a.toml").write_text(f'prompt = "{text}"')
    assert read_toml(tmp_path / "a.toml") == {"prompt": text}
