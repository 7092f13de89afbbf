"""How tokens become sequences and batches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsv3.data import token_cache
from dsv3.data.rows import Examples, shuffled
from dsv3.data.tokenizer import load_tokenizer
from tests.data.files import TEXT, load, targets, write
from tests.test_tokenizer import write_bpe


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
