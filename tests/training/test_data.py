import errno
import gzip
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsv3.data import corpus, token_cache, token_files
from dsv3.data.batches import Examples, load_data, ready_made_length, shuffled
from dsv3.data.tokenizer import ByteTokenizer, load_tokenizer
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.test_files import damaged, reuses_tmp_path, savings, texts, value_or_usage_error
from tests.test_tokenizer import write_bpe

TEXT = "".join(f"Line {n} of the café's text.\n" for n in range(100))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "dsv3" / "tokens"


def load(path, eval_data=None, seq_len=16, tokenizer=None, vocab_size=300):
    tokenizer = tokenizer or ByteTokenizer()
    return load_data(path, eval_data, tokenizer, seq_len=seq_len, vocab_size=vocab_size)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def targets(sequences):
    tokens, scored = sequences.batch(0, len(sequences), None)
    return bytes(tokens[:, 1:][scored[:, 1:]].tolist())


def stream(path, tokenizer=None):
    return token_cache.tokenise(path, tokenizer or ByteTokenizer()).stream.tolist()


def test_every_token_is_a_target_once_and_the_tail_is_held_out(tmp_path):
    train, held_out = load(write(tmp_path / "a.txt", TEXT))
    whole = (len(TEXT.encode()) - 1) // 16
    assert (len(train), len(held_out)) == (whole - whole // 20, whole // 20)
    assert targets(train) + targets(held_out) == TEXT.encode()[1 : whole * 16 + 1]


def test_eval_data_leaves_the_training_text_whole_and_may_be_short(tmp_path):
    train, held_out = load(write(tmp_path / "a.txt", TEXT), write(tmp_path / "b.txt", "short\n"))
    assert len(train) == (len(TEXT.encode()) - 1) // 16
    assert targets(held_out) == b"hort\n"


def test_default_text_does_not_leak_into_its_held_out_tail():
    train, held_out = load(None, seq_len=128)
    seen, unseen = targets(train), targets(held_out)
    paragraphs = [part for part in unseen.split(b"\n\n") if len(part) > 80]
    assert len(seen) > 200_000 and len(paragraphs) > 20
    assert sum(part in seen for part in paragraphs) <= len(paragraphs) // 20


@given(st.integers(1, 300), st.integers())
def test_a_pass_holds_every_sequence_once(size, seed):
    assert sorted(shuffled(i, size, str(seed)) for i in range(size)) == list(range(size))


def test_order_depends_on_seed_and_pass_but_not_on_batch_size(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(200).reshape(50, 4))
    train, held_out = load(tmp_path / "a.npy", seq_len=3)
    with torch.device("meta"):
        tokens, scored = train.batch(0, 100, 7)
    first, second = tokens[:, 0].view(2, 50).tolist()
    assert held_out is None and scored.all() and tokens.dtype == torch.int64
    assert sorted(first) == sorted(second) == list(range(0, 200, 4))
    assert first not in (second, sorted(first), train.batch(0, 50, 8)[0][:, 0].tolist())
    assert torch.equal(tokens[45:58], train.batch(45, 13, 7)[0])


def test_only_the_completion_is_scored_and_it_follows_its_prompt(tmp_path):
    records = [{"prompt": "2+2=", "completion": "4"}, {"prompt": "hi", "completion": " you"}]
    train, held_out = load(write(tmp_path / "a.jsonl", records), seq_len=6)
    tokens, scored = train.batch(0, 2, None)
    assert [bytes(row) for row in tokens.tolist()] == [b"2+2=4\0\0", b"hi you\0"]
    assert scored.int().tolist() == [[0, 0, 0, 0, 1, 0, 0], [0, 0, 1, 1, 1, 1, 0]]
    assert held_out is None


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30)), max_size=12), st.integers(1, 12))
def test_long_examples_score_each_completion_token_once(lengths, seq_len):
    class SmallBlocks(Examples):
        BLOCK = 3

    edges = np.cumsum([0, *(n for pair in lengths for n in pair)])
    bounds = np.stack([edges[:-1:2], edges[1::2], edges[2::2]], axis=1)
    examples = SmallBlocks(np.arange(edges[-1]), bounds, seq_len)
    rows = [examples[i] for i in range(len(examples))]
    scored = [ids[max(unscored, 1) :].tolist() for ids, unscored in rows]
    assert all(scored) and all(len(ids) <= seq_len + 1 for ids, _ in rows)
    assert [i for row in scored for i in row] == [i for _, a, b in bounds for i in range(a, b)]


def test_a_prompt_is_not_cut_in_silence(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "0123456789", "completion": "ab"}])
    with pytest.warns(UserWarning, match="1 of 1 prompts lose their beginning"):
        train, _ = load(path, seq_len=5)
    assert bytes(train.batch(0, 1, None)[0][0].tolist()) == b"6789ab"


def test_documents_and_completions_get_start_and_end_tokens(tmp_path):
    tokenizer = load_tokenizer(write_bpe(tmp_path / "bpe", add_bos_token=True))
    records = [{"text": "the fox"}, {"prompt": "the", "completion": " dog"}, {"text": "a</s>"}]
    tokens = token_cache.tokenise(write(tmp_path / "a.jsonl", records), tokenizer)
    assert tokens.stream.tolist() == tokenizer.encode("the fox</s><s>a</s>")
    assert tokens.examples.tolist() == tokenizer.encode("the dog</s>")
    assert tokens.bounds.tolist() == [[0, 2, 4]]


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


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (np.arange(301), "token id 300"),
        (np.arange(-100, 40), "token id -100"),
        (np.zeros(50), "integers"),
        (np.zeros((2, 9), int), "--seq-len 8"),
        (np.zeros((2, 2, 17), int), "shape"),
        (np.array([[1], [1, 2]], object), "equal length"),
    ],
)
def test_bad_token_files_are_refused(tmp_path, ids, cause):
    np.save(tmp_path / "a.npy", ids)
    with pytest.raises(UsageError, match=cause):
        load(tmp_path / "a.npy")


def test_token_files_read_in_any_integer_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_REMEMBER_ABOVE_BYTES", 0)
    ids = np.arange(34).reshape(2, 17)
    np.save(tmp_path / "rows.npy", np.asfortranarray(ids.astype(">u2")))
    np.save(tmp_path / "stream.npy", ids.flatten())
    assert [ready_made_length(tmp_path / n) for n in ("rows.npy", "stream.npy")] == [16, None]
    assert load(tmp_path / "rows.npy")[0].batch(0, 2, None)[0].tolist() == ids.tolist()
    assert targets(load(tmp_path / "stream.npy")[0]) == bytes(range(1, 33))
    os.truncate(tmp_path / "stream.npy", 200)
    with pytest.raises(UsageError, match="cut off"):
        load(tmp_path / "stream.npy")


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


@pytest.mark.parametrize("shape", [(1, 99999), (1, 50), (4, 5000), (5000, 2)])
def test_a_sequence_length_from_an_odd_shape_is_not_taken_in_silence(tmp_path, shape):
    np.save(path := tmp_path / "a.npy", ids := np.zeros(shape, np.uint8))
    named = rf"shape is \[{shape[0]}, {shape[1]}\].*--seq-len {shape[1] - 1}.*reshape"
    with pytest.warns(UserWarning, match=named):
        assert ready_made_length(path) == shape[1] - 1
    with pytest.raises(UsageError, match=named):
        load(path)
    np.save(path, ids.reshape(-1))
    assert ready_made_length(path) is None and len(load(path)[0]) == (ids.size - 1) // 16


def test_a_column_of_ids_is_refused_with_its_shape_and_the_fix(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((99, 1), int))
    with pytest.raises(UsageError, match=r"shape is \[99, 1\].*reshape"):
        load(tmp_path / "a.npy")


@pytest.mark.filterwarnings("error")
def test_ordinary_ready_made_rows_get_no_warning(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((8, 129), int))
    assert ready_made_length(tmp_path / "a.npy") == 128
