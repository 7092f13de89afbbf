import json
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from dsv3.data.tokenizer import ByteTokenizer, folder_tokenizer, load_tokenizer
from dsv3.errors import UsageError

TEXT = "Grüße , 世界 🙂 !\r\n\tit 's\x00  done\xad"


def write_bpe(folder, **settings):
    """A small byte-level BPE, with start and end tokens at 0 and 1 as DeepSeek's has."""
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    engine.train_from_iterator(["the quick brown fox jumps over the lazy dog, again\n\n"], trainer)
    engine.enable_truncation(8)
    folder.mkdir(exist_ok=True)
    engine.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@given(st.text())
def test_bytes_lose_no_character(text):
    tokenizer = load_tokenizer("bytes")
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text


def save(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    for name, text in tokenizer.files.items():
        (folder / name).write_text(text, encoding="utf-8")


def test_ids_that_are_no_bytes_decode_without_an_error():
    assert ByteTokenizer().decode([104, 300, 0xE4, 105]) == "h\ufffd\ufffdi"


def test_transformers_reads_the_saved_bytes_tokenizer_alike(tmp_path):
    from transformers import AutoTokenizer

    from dsv3.config import Config

    save(ByteTokenizer(), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(Config().to_dict()))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXT).input_ids == list(TEXT.encode())
    assert theirs.decode(list(TEXT.encode())) == TEXT


def test_only_a_real_tokenizer_needs_the_extra(tmp_path, monkeypatch):
    save(ByteTokenizer(), tmp_path / "bytes")
    write_bpe(tmp_path / "bpe")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert isinstance(folder_tokenizer(tmp_path / "bytes"), ByteTokenizer)
    assert folder_tokenizer(tmp_path) is None
    with pytest.raises(UsageError, match=r"dsv3\[hub\]"):
        folder_tokenizer(tmp_path / "bpe")


def test_truncation_in_the_file_does_not_cut_text(tmp_path):
    tokenizer = load_tokenizer(write_bpe(tmp_path) / "tokenizer.json")
    assert tokenizer.decode(tokenizer.encode(TEXT * 3)) == TEXT * 3


def test_start_token_is_added_once_and_only_when_asked_for(tmp_path):
    plain = load_tokenizer(write_bpe(tmp_path / "a"))
    asked = load_tokenizer(write_bpe(tmp_path / "b", add_bos_token=True))
    assert asked.encode("the dog") == [0, *plain.encode("the dog")] == asked.encode("<s>the dog")
    assert (plain.bos_id, plain.eos_id) == (None, 1)


def test_saving_keeps_the_settings_and_the_chat_template(tmp_path):
    source = write_bpe(tmp_path / "a", add_bos_token=True)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    save(load_tokenizer(source), tmp_path / "b")
    assert load_tokenizer(tmp_path / "b").fingerprint() == load_tokenizer(source).fingerprint()
    assert (tmp_path / "b" / "chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize(
    ("content", "cause"), [('{"a": 1}', "not a tokenizer.json"), ('{"version": "1', "cut off")]
)
def test_a_broken_file_is_named(tmp_path, content, cause):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(UsageError, match=f"tokenizer.json.*{cause}"):
        load_tokenizer(tmp_path)


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean bytes"):
        load_tokenizer("byte")


def test_the_readers_do_not_import_torch():
    code = "import sys, dsv3.config, dsv3.data.tokenizer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
