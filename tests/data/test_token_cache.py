"""The token cache is never stale, damaged or built twice."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dsv3.data import corpus, token_cache, token_files
from dsv3.data.tokenizer import ByteTokenizer, load_tokenizer
from dsv3.errors import UsageError
from tests.data.files import TEXT, load, stream, write
from tests.test_tokenizer import write_bpe


def test_ranks_that_ask_at_once_tokenise_once(tmp_path, monkeypatch):
    path, reads = write(tmp_path / "a.txt", TEXT), []
    monkeypatch.setattr(
        token_cache, "read_records", lambda file: reads.append(file) or corpus.read_records(file)
    )
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(stream, [path] * 4)) == [list(TEXT.encode())] * 4
    assert reads == [path]


def test_an_edit_or_another_tokenizer_is_not_served_stale_tokens(tmp_path, cache):
    path = write(tmp_path / "a.txt", "the dog\n")
    assert bytes(stream(path)) == b"the dog\n"
    assert bytes(stream(write(path, "the fox\n"))) == b"the fox\n"
    assert len(list(cache.glob("*/*/stream"))) == 1
    assert len(stream(path, load_tokenizer(write_bpe(tmp_path / "bpe")))) < 8


def test_a_full_disk_leaves_no_entry_behind(tmp_path, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match=r"No space left.*XDG_CACHE_HOME"):
        stream(write(tmp_path / "a.txt", TEXT))
    assert not list(cache.glob("*/*"))


DAMAGE = {
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "missing": lambda path: path.unlink(),
    "longer": lambda path: path.write_bytes(path.read_bytes() * 2),
    "one bit": lambda path: path.write_bytes(
        (old := path.read_bytes())[:-1] + bytes([old[-1] ^ 1])
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_rebuilt(tmp_path, cache, damage):
    path = write(tmp_path / "a.jsonl", [{"text": TEXT}, {"prompt": "2+2=", "completion": "4"}])

    def read():
        return [np.array(part).tolist() for part in token_cache.tokenise(path, ByteTokenizer())]

    whole, files = read(), sorted(cache.glob("*/*/*"))
    assert len(files) >= 4
    for file in files:
        DAMAGE[damage](file)
        assert read() == whole, file.name


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_id_range_lets_no_stray_id_through(tmp_path, cache, monkeypatch, damage):
    monkeypatch.setattr(token_files, "_REMEMBER_ABOVE_BYTES", 0)
    np.save(tmp_path / "a.npy", np.arange(302))
    load(tmp_path / "a.npy", vocab_size=302)
    DAMAGE[damage](next(cache.glob("*/*/range")))
    with pytest.raises(UsageError, match="token id 301,"):
        load(tmp_path / "a.npy", vocab_size=301)
