"""Which files and records are read as text, and which are refused."""

import gzip
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv3.data import corpus
from dsv3.data.tokenizer import ByteTokenizer
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.data.files import TEXT, load, stream, write
from tests.test_files import damaged, reuses_tmp_path, savings, texts, value_or_usage_error

LINES = '{"text": "één"}\n{"text": "two\\n", "id": 2}\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a b.TXT", "\ufeffeen\r\ntwo".replace("een", "één")),
        ("données.JSONL", LINES.replace("}\n", "}\r\n\r\n").encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", LINES),
        ("list.jsonl", json.dumps([{"text": "één"}, {"text": "two"}], indent=2)),
        ("table.jsonl", [{"text": t, "prompt": None, "completion": None} for t in ("één", "two")]),
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, name, content):
    assert bytes(stream(write(tmp_path / name, content))) == "één\ntwo\n".encode()


@reuses_tmp_path
@given(st.lists(st.tuples(texts, texts), max_size=4), savings, st.sampled_from(["\n", "\n \n"]))
def test_any_records_read_alike_however_they_were_saved(tmp_path, pairs, saving, gap):
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    lines = gap.join(json.dumps(record, ensure_ascii=False) for record in records)
    with saving.of(lines, tmp_path / "é b.JSONL.GZ") as path:
        assert list(corpus.read_records(path)) == pairs


@reuses_tmp_path
@given(damaged(b'{"text": "\\ud83d\\ude42"}\n{"prompt": "a", "completion": "b"}\n'))
def test_damaged_records_give_tokens_or_a_usage_error(tmp_path, data):
    def read(path):
        for record in corpus.read_records(path):
            ByteTokenizer().encode_plain([text for text in record if isinstance(text, str)])

    value_or_usage_error(read, tmp_path / "a.jsonl", data)


def test_json_lines_under_another_name_are_not_taken_for_prose_in_silence(tmp_path):
    with pytest.warns(UserWarning, match=r"end its name in \.jsonl"):
        stream(write(tmp_path / "a.jsonl.txt", LINES))


def test_a_missing_file_gets_the_nearest_name_or_none(tmp_path):
    write(tmp_path / "Train.TXT", TEXT)
    with pytest.raises(UsageError, match=r"Did you mean .*Train\.TXT"):
        load(tmp_path / "train.txt")
    with pytest.raises(UsageError, match=r"No such file or directory\.$"):
        load(tmp_path / "corpus")


def test_a_folder_is_read_in_order_and_names_what_it_skips(tmp_path):
    for name in ("b.txt", "a/z.md", ".git/x.txt", "._b.txt", "README.md", "c.parquet"):
        write(tmp_path / name, name)
    with pytest.warns(UserWarning, match="not training on README.md, c.parquet"):
        assert bytes(stream(tmp_path)) == b"a/z.md\nb.txt\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "no text"),
        ("a.txt", "too short", "10 tokens are too few.*--seq-len"),
        ("a.txt", "é" * 50, "token id 195.*vocab_size is 128"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3.*cut off"),
        ("a.jsonl", [{"text": "a"}, {"Text": "b"}], "line 2.*Did you mean text"),
        ("a.jsonl", [{"prompt": "a"}], 'line 1.*"completion"'),
        ("a.jsonl", [{"text": 5}], "line 1.*must be a string"),
        ("a.jsonl", [{"text": "\ud83d"}], "line 1.*half a character"),
        ("a.jsonl", ["a"], "line 1.*expected an object"),
        ("a.npy", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.npy", "1 2 3", "not a whole .npy"),
    ],
)
def test_bad_text_is_refused_with_its_place(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        load(write(tmp_path / name, content), vocab_size=128)


def test_a_run_inside_its_data_folder_resumes_on_the_same_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.txt", TEXT)
    flags = "train --data . --eval-data . --out run --batch-size 2 --seq-len 16 --device cpu"
    assert main([*flags.split(), "--steps=1"]) == 0
    assert main([*flags.split(), "--steps=2", "--resume"]) == 0
    printed = capsys.readouterr()
    assert "checkpoint of step 1" in printed.out and "The data is not" not in printed.err


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["runs/20260101-120000", "."])
@pytest.mark.parametrize("lacks", [[], ["model"], ["model", "checkpoints"], ["*.jsonl"]])
def test_what_a_run_wrote_is_not_data(tmp_path, short_run, place, lacks):
    ignore = shutil.ignore_patterns(".*", *lacks)
    shutil.copytree(short_run, tmp_path / place, ignore=ignore, dirs_exist_ok=True)
    write(tmp_path / place / "profile" / "rank-0.json", "{}")
    write(tmp_path / "a.txt", TEXT)
    assert bytes(stream(tmp_path)) == TEXT.encode()


def test_other_files_beside_a_run_or_a_model_are_skipped_by_name(tmp_path, short_run):
    write(shutil.copytree(short_run, tmp_path / "run") / "log.txt", "step 1")
    shutil.copytree(short_run / "model", tmp_path / "z")
    write(tmp_path / "a.txt", TEXT)
    with pytest.warns(UserWarning, match="not training on run/log.txt, z/config.json"):
        assert bytes(stream(tmp_path)) == TEXT.encode()


def test_data_that_only_bears_the_names_of_a_run_is_read(tmp_path):
    write(tmp_path / "checkpoints" / "a.txt", "one")
    write(tmp_path / "metrics.jsonl", [{"step": 1, "text": "two"}])
    write(tmp_path / "model" / "a.txt", "three")
    assert bytes(stream(tmp_path)) == b"one\ntwo\nthree\n"
