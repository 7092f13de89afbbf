"""A folder as Kimi K2's and Moonlight's: a tiktoken.model, its settings, and code not to run."""

import base64
import json

import pytest

from dsv3.data.tokenizer import folder_tokenizer, load_tokenizer
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import edit_json, our_folder
from tests.checkpoint.mock_hub import serving
from tests.checkpoint.runs import contents
from tests.data.chats import assistant, marked, template, user
from tests.data.files import write

MERGES = ["12", "123", "34", "ab", " ab", "bC", "b'", "ab'", "ab's", b"b\xe4", b"\xe4\xb8", "世"]
PIECES = [bytes([n]) for n in range(256)] + [m.encode() if type(m) is str else m for m in MERGES]
SPECIAL = ["[BOS]", "[EOS]", "<|im_end|>", "<user>", "<assistant>", "<think>"]
BOS, EOS, END = range(len(PIECES), len(PIECES) + 3)
CODE = "raise SystemExit('This was run.')\n"


def write_tiktoken(folder):
    folder.mkdir(exist_ok=True)
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {n: {"content": t, "special": t != "<think>"} for n, t in enumerate(SPECIAL, BOS)}
    settings = {
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "chat_template": template("{{ m.content }}", end="<|im_end|>"),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_kimi.py").write_text(CODE)
    return folder


def pieces(tokenizer, text):
    return [tokenizer.spell([token]) for token in tokenizer.encode(text)]


def test_text_is_split_as_kimi_splits_it(tmp_path):
    tokenizer = folder_tokenizer(write_tiktoken(tmp_path))
    # Digits go in threes, a capital starts a word, a contraction stays, and Han stands apart.
    assert pieces(tokenizer, "12341234") == ["123", "4", "12", "34"]
    assert pieces(tokenizer, "bC,ab's") == ["b", "C", ",", "ab's"]
    assert pieces(tokenizer, "b世  ab") == ["b", "世", " ", " ab"]
    assert tokenizer.encode(f"[EOS]<|reserved_token_{BOS + 9}|>") == [EOS, BOS + 9]
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (None, EOS, BOS + 256)
    assert tokenizer.decode([*tokenizer.encode("<think>é🙂<|im_end|>"), 9999]) == "<think>é🙂"


def test_a_long_run_does_not_overflow_tiktokens_matcher(tmp_path):
    tokenizer, text = folder_tokenizer(write_tiktoken(tmp_path)), " " * 1_100_000 + "x"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_pattern_in_the_folders_code_is_read_and_not_run(tmp_path):
    kimi = folder_tokenizer(write_tiktoken(tmp_path))
    code = CODE + 'class T:\n    pat_str = "|".join([r"\\d{1,2}", r"\\D+"])'
    (tmp_path / "tokenization_kimi.py").write_text(code)
    assert pieces(other := folder_tokenizer(tmp_path), "1234") == ["12", "34"]
    assert other.fingerprint() != kimi.fingerprint()


@pytest.mark.filterwarnings("ignore:.*no end token")
def test_replies_and_completions_are_scored_from_the_token_that_holds_their_start(tmp_path):
    records = [{"prompt": "世 ", "completion": "ab"}, {"messages": [user("é世"), assistant("é")]}]
    assert marked(write_tiktoken(tmp_path / "model"), records) == [
        "世« ab[EOS]»",
        "[BOS]<user>é世<assistant>«é<|im_end|>»",
    ]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("tiktoken.model", lambda text: text + "YWJj", "line 269.*not a token in base64"),
        ("tiktoken.model", lambda text: text + "YWJj 3\n", "ranks must be"),
        ("tiktoken.model", lambda text: text[: text.index("QQ==")], "no token for the byte 0x41"),
        ("tiktoken.model", lambda text: "version https://git-lfs", "git lfs pull"),
        ("tokenizer_config.json", lambda text: "{}", "added_tokens_decoder"),
        ("tokenizer_config.json", lambda text: text.replace(f'"{BOS}"', '"5"'), "of one model"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, change, cause):
    path = write_tiktoken(tmp_path) / name
    path.write_text(change(path.read_text()))
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        load_tokenizer(tmp_path)


@pytest.mark.filterwarnings("error", "ignore:--steps was", "ignore::ResourceWarning")
def test_it_goes_from_the_hub_through_a_run_to_a_chat(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = our_folder(tmp_path / "served", vocab_size=BOS + 256, eos_token_id=END)
    write(write_tiktoken(source) / "generation_config.json", json.dumps({"eos_token_id": END}))
    write(tmp_path / "a.jsonl", [{"messages": [user("12"), assistant("ab")]}])
    train = (
        "train --model owner/model --data a.jsonl --out run --batch-size 1 --seq-len 8 --lr 0.02"
    )
    with serving(tmp_path, monkeypatch) as hub:
        hub.repositories["owner/model"] = source
        assert load_tokenizer("owner/model").fingerprint() == load_tokenizer(source).fingerprint()
        assert main([*train.split(), "--steps=1"]) == 0
        assert main([*train.split(), "--steps=20", "--resume"]) == 0
    names = "tiktoken.model", "tokenizer_config.json", "tokenization_kimi.py"
    for saved in tmp_path / "run/model", tmp_path / "run/checkpoints/step-20":
        assert {name: contents(source)[name] for name in names}.items() < contents(saved).items()
        for name in "config.json", "generation_config.json":
            assert json.loads((saved / name).read_text())["eos_token_id"] == [EOS, END]
    capsys.readouterr()
    assert main(["generate", "--model=run", "--chat", "--prompt=12", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["text"], result["token_ids"][-1]) == ("ab", END)


def test_it_replaces_another_tokenizer_in_a_saved_model(tmp_path):
    from dsv3 import load_pretrained, save_pretrained
    from tests.test_tokenizer import write_bpe

    model = load_pretrained(write_bpe(our_folder(tmp_path / "a", vocab_size=BOS + 256)))
    (write_tiktoken(tmp_path / "kimi") / "tokenization_kimi.py").unlink()
    edit_json(tmp_path / "kimi/tokenizer_config.json", add_bos_token=True)
    save_pretrained(model, tmp_path / "a", tokenizer=load_tokenizer(tmp_path / "kimi"))
    assert folder_tokenizer(tmp_path / "a").encode("123") == [BOS, 257]
    assert json.loads((tmp_path / "a/config.json").read_text())["eos_token_id"] == EOS
