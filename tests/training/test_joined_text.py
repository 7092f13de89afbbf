"""Text that is read in pieces must get the ids of the whole, under every kind of tokenizer."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from dsv3.data import corpus, token_cache
from dsv3.data.tokenizer import load_tokenizer

PIECES = ["Q: hi\nA:\n", "yes", " yes", "the dog", ",", "\n\n", "  ", "你好。", "é", "</s>", "123"]
KINDS = ["metaspace", "first word", "llama 2", "byte level", "prefix space", "three digits"]


def trained(kind):
    engine = Tokenizer(models.BPE())
    if kind == "llama 2":  # No words at all: merges may span anything.
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        engine.normalizer = normalizers.Sequence(marks)
    else:
        engine.pre_tokenizer = {
            "metaspace": pre_tokenizers.Metaspace(),
            "first word": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
            "byte level": pre_tokenizers.ByteLevel(add_prefix_space=False),
            "prefix space": pre_tokenizers.ByteLevel(add_prefix_space=True),
            "three digits": pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated"),
        }[kind]
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["</s>"], show_progress=False)
    engine.train_from_iterator([a + b for a in PIECES for b in PIECES], trainer)
    return engine


@pytest.fixture(scope="module", autouse=True)
def _short_passages(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(corpus, "PASSAGE_CHARACTERS", 1100)
        patch.setattr("dsv3.files.CHUNK_BYTES", 777)
        yield


def tokens_of(folder, engine, records, **special):
    engine.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return token_cache.tokenise(folder / "a.jsonl", load_tokenizer(folder))


@pytest.mark.parametrize("kind", KINDS)
def test_an_example_has_the_joined_ids_and_scores_those_that_reach_its_completion(tmp_path, kind):
    engine = trained(kind)
    pairs = [(a, b) for a in [*PIECES, "the d", "yes "] for b in [*PIECES, "og", ""]]
    tokens = tokens_of(tmp_path, engine, [{"prompt": a, "completion": b} for a, b in pairs])
    for (prompt, completion), (start, middle, end) in zip(pairs, tokens.bounds, strict=True):
        joined = engine.encode(prompt + completion)
        assert tokens.examples[start:end].tolist() == joined.ids
        assert end - middle == sum(stop > len(prompt) for _, stop in joined.offsets)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.integers(1, 500)), min_size=3, max_size=5))
def test_a_long_document_has_the_ids_of_its_whole_text(tmp_path, kind, runs):
    engine, text = trained(kind), "".join(piece * count for piece, count in runs) + "yes"
    tokens = tokens_of(tmp_path, engine, [{"text": text}] * 2, eos_token="</s>")
    assert tokens.stream.tolist() == [*engine.encode(text).ids, 0] * 2


def test_a_text_file_read_in_chunks_has_the_ids_of_its_whole_text(tmp_path):
    engine, text = trained("llama 2"), "".join(PIECES) * 300 + "\n"
    engine.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    tokens = token_cache.tokenise(tmp_path / "a.txt", load_tokenizer(tmp_path))
    assert tokens.stream.tolist() == engine.encode(text).ids


def test_the_newline_after_a_document_gains_no_space(tmp_path):
    engine = trained("metaspace")
    tokens = tokens_of(tmp_path, engine, [{"text": "the dog"}])
    assert tokens.stream.tolist() == engine.encode("the dog\n").ids
