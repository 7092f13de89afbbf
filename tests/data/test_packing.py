"""Packed rows hold the same records as rows of their own, and little padding."""

import random
import sys
import warnings

import numpy as np
import pytest

from dsv3.data.batches import load_data
from dsv3.data.packing import first_fit
from dsv3.data.tokenizer import ByteTokenizer
from dsv3.errors import UsageError
from tests.data.chats import conversations, marked, read, write_chat_tokenizer
from tests.data.files import write
from tests.ranks import run

PAIRS = [{"prompt": "the fox " * n, "completion": "jumps " * (9 - n)} for n in range(9)]


def load(path, seq_len, eval_data=None):
    return load_data(path, eval_data, ByteTokenizer(), seq_len=seq_len, vocab_size=256, pack=True)


@pytest.mark.parametrize("seq_len", [1, 7, 40, 400])
def test_packing_keeps_each_piece_and_cutting_each_scored_token(tmp_path, seq_len):
    folder, records = write_chat_tokenizer(tmp_path / "model"), conversations(9) + PAIRS

    def pieces(*options):
        rows, _ = read(folder, records, *options)
        found = [piece for row in rows.rows(0, len(rows), None) for piece in row]
        return [(ids.tolist(), ids[1:][scored[1:]].tolist()) for ids, scored in found], rows.counts

    whole, _ = pieces(400)
    with warnings.catch_warnings(record=True, action="always") as said:
        (alone, counts), (packed, packed_counts) = pieces(seq_len), pieces(seq_len, True)
    assert sorted(alone) == sorted(packed) and counts == packed_counts
    assert [n for _, ids in alone for n in ids] == [n for _, ids in whole for n in ids]
    cut = sum(len(ids) > seq_len + 1 for ids, _ in whole)
    assert counts["cut_records"] == cut
    assert [f"{cut} of 18 records are cut" in str(w.message) for w in said] == [True] * 2 * bool(
        cut
    )


def test_positions_start_again_with_each_record_and_with_the_padding(tmp_path):
    records = [{"text": "ab"}, {"prompt": "cd", "completion": "e"}, {"text": "fghijkl"}]
    rows, _ = load(write(tmp_path / "a.jsonl", records), 8)
    tokens, scored = rows.batch(0, 2, None)
    assert [bytes(row) for row in tokens.tolist()] == [b"fghijkl\n\0", b"ab\ncde\0\0\0"]
    assert scored.int().tolist() == [[0, 1, 1, 1, 1, 1, 1, 1, 0], [0, 1, 1, 0, 0, 1, 0, 0, 0]]
    assert rows.positions(0, 2, None).tolist() == [[*range(8), 0], [0, 1, 2] * 3]
    for seed in range(4):
        assert (
            (rows.positions(0, 6, seed)[:, 3] == 0) == (rows.batch(0, 6, seed)[0][:, 0] == 97)
        ).all()


def test_a_long_document_goes_on_in_further_rows(tmp_path):
    folder = write_chat_tokenizer(tmp_path / "model")
    with pytest.warns(UserWarning, match="1 of 2 records are cut"):
        texts = marked(folder, [{"text": "0123456"}, {"text": "7"}], seq_len=5, pack=True)
    assert texts == ["0«12345»", "5«6</s>»", "7«</s>»"]


def test_whole_records_are_held_out_unless_there_is_other_data_for_that(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": f"{n:02}"} for n in range(40)])
    train, held_out = load(path, 5)
    assert len(train) == 19 and bytes(held_out.batch(0, 1, None)[0][0].tolist()) == b"38\n39\n"
    assert list(map(len, load(path, 5, path))) == [20, 20]


@pytest.mark.parametrize("order", [list, sorted])
def test_records_of_20_to_2000_tokens_leave_under_2_percent_of_padding(tmp_path, order):
    draw = random.Random(0)
    lengths = order(draw.randint(20, 2000) for _ in range(1000))
    path = write(tmp_path / "a.jsonl", [{"text": "a" * (length - 1)} for length in lengths])
    rows, _ = load(path, 4096, path)
    tokens, _ = rows.batch(0, len(rows), 0)
    assert tokens.count_nonzero() == sum(lengths) > 0.98 * tokens.numel()


def test_no_row_overflows_and_no_piece_is_lost(tmp_path):
    places = [(0, 100 * n, 0, 100 * n + 1 + n * n % 10) for n in range(200)]
    rows = list(first_fit(places, 10, tmp_path))
    assert sorted(place for row in rows for place in row) == places
    assert max(sum(end - start for _, start, _, end in row) for row in rows) == 10


def test_token_ids_have_no_records_to_pack(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(50))
    with pytest.raises(UsageError, match=r"a\.npy: --pack needs records"):
        load(tmp_path / "a.npy", 8)
    _, held_out = load(None, 8, tmp_path / "a.npy")
    assert held_out.batch(0, 1, None)[0].tolist() == [list(range(9))]


# The peak is /proc's, since getrusage's starts at that of the parent process.
MEASURE = """
import pathlib, re, sys
from dsv3.data.batches import load_data
from dsv3.data.tokenizer import ByteTokenizer
path, sizes = pathlib.Path(sys.argv[1]), {"seq_len": 4096, "vocab_size": 256}
train, held_out = load_data(path, None, ByteTokenizer(), pack=True, **sizes)
for start in range(0, 3200, 16):
    train.batch(start, 16, 0), train.positions(start, 16, 0)
rows = len(train) + len(held_out)
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(int(peak) / 1024, 1 - int(sys.argv[2]) / rows / 4097)
"""


@pytest.mark.slow
def test_memory_is_flat_from_100_000_records_to_1_000_000(tmp_path):
    peaks = []
    for count in 100_000, 1_000_000:
        draw, total = random.Random(0), 0
        with (tmp_path / "a.jsonl").open("w") as file:
            for _ in range(count):
                total += (length := draw.randint(20, 2000))
                file.write(f'{{"text": "{"a" * (length - 1)}"}}\n')
        done = run([sys.executable, "-c", MEASURE, tmp_path / "a.jsonl", str(total)])
        peak, padding = map(float, done.stdout.split())
        print(f"{count:,} records: {peak:.0f} MiB, {padding:.3%} of padding")
        peaks.append(peak)
        assert padding < 0.02
    assert peaks[1] < peaks[0] + 5
