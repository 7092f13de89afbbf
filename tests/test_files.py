import codecs
import gzip
import json
import sys

import huggingface_hub
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsv3 import files
from dsv3.errors import UsageError
from dsv3.files import printable, read_json, read_text, read_toml, text_lines
from dsv3.hub import locate

reuses_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my données"


@reuses_tmp_path
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r")),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_text_is_the_same_in_every_encoding_and_at_every_chunk_boundary(
    path, monkeypatch, text, encoding, newline, zipped
):
    monkeypatch.setattr(files, "CHUNK_BYTES", 5)
    data = ("\ufeff" + text.replace("\n", newline)).encode(encoding)
    path.write_bytes(gzip.compress(data, mtime=0) if zipped else data)
    assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_recognised(path, encoding):
    path.write_bytes('lr = 0.1\r\n\r\nout = "é"'.encode(encoding))
    assert read_toml(path) == {"lr": 0.1, "out": "é"}


def test_lines_keep_their_numbers_and_split_only_at_newlines(path):
    path.write_bytes("a\r\n \r\nb\u2028c\x0c\nd".encode())
    assert list(text_lines(path)) == [(1, "a"), (3, "b\u2028c\x0c"), (4, "d")]


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (read_json, b"", "empty"),
        (read_json, b'{\n"a": 1,\n"b": [1', "line 3.*cut off"),
        (read_json, b"{\n'a': 1}", "line 2.*column 1"),
        (read_json, b'{"a": 1, "a": 2}', "'a' has two different values"),
        (read_json, b'{"a": 1,\n}', "comma"),
        (read_json, b"// mine\n{}", "no comments"),
        (read_json, b"[" * 65 + b"]" * 65, "nested deeper"),
        (read_json, b"[" * 100_000, "nested deeper"),
        (read_json, b"9" * 5000, "digits"),
        (read_toml, b"a = 1\nb = \n", "line 2"),
        (read_toml, b"a = " + b"[" * 5000, "nested deeper"),
        (read_text, b"version https://git-lfs.github.com/spec/v1\noid", "git lfs pull"),
        (read_text, b"a\nb\ncaf\xe9 au lait", "line 3.*0xe9.*UTF-8"),
        (read_text, codecs.BOM_UTF16_LE + b"a\0\n\0b", "line 2"),
        (read_text, b"PK\x03\x04\n\0\0\0 zip", "line 2.*not text"),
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
@given(st.binary(max_size=40))
def test_any_bytes_give_a_value_or_a_usage_error(path, data):
    path.write_bytes(b'{"a": ' + data + b"}")
    try:
        assert read_json(path) == json.loads(path.read_bytes())
    except UsageError as error:
        assert printable(error) == str(error)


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
