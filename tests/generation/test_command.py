import json
import sys

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import dsv3
from dsv3.cli import generate as command
from dsv3.cli.main import RANK_COMMANDS, Parser, main
from dsv3.data.tokenizer import ByteTokenizer, load_tokenizer
from dsv3.errors import UsageError
from dsv3.generation.chat import render_chats
from dsv3.generation.streaming import TextStream
from tests.generation.models import PROMPTS, lists, small_model, uncached
from tests.ranks import run, torchrun

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
  {% if message.role == 'system' %}
[{{ message.content | tojson }}]
    {% continue %}
  {% endif %}
{% generation %}{{ message['role'] }}: {{ message['content'] }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %} assistant:{% endif %}"""
TURN = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def model():
    return small_model(vocab_size=256)


@pytest.fixture
def folder(model, tmp_path):
    dsv3.save_pretrained(model, tmp_path, tokenizer=ByteTokenizer())
    return tmp_path


@pytest.fixture
def call(capsys):
    def call(*flags, status=0):
        argv = ["generate", "--device=cpu", "--max-new-tokens=6", *map(str, flags)]
        code, printed = main("dsv3", RANK_COMMANDS, argv), capsys.readouterr()
        assert code == status, printed.err
        return json.loads(printed.out) if "--json" in flags else printed

    return call


def test_json_holds_the_new_tokens_of_each_prompt_in_order(call, model, folder):
    (folder / "prompt.txt").write_text("né", encoding="utf-16")
    prompts = "--prompt", "ab", "--prompt-ids", "[7, 8]", "--prompt-file", folder / "prompt.txt"
    results = call("--model", folder, *prompts, "--json")["results"]
    for result, prompt in zip(results, [b"ab", [7, 8], "né".encode()], strict=True):
        new = uncached(model, prompt, 6)[-6:]
        text = bytes(new).decode(errors="replace")
        assert result == {"token_ids": new, "text": text, "finish": "length"}


def test_without_a_tokenizer_text_is_null_and_ids_are_printed(call, model, folder):
    (folder / "tokenizer.json").unlink()
    new = uncached(model, [1], 6)[1:]
    assert call("--model", folder, "--prompt-ids=1", "--json")["results"][0]["text"] is None
    assert call("--model", folder, "--prompt-ids=1").out == ",".join(map(str, new)) + "\n"
    assert "--tokenizer" in call("--model", folder, "--prompt=a", status=2).err


def test_the_folders_end_token_stops_it_unless_overridden(call, model, folder):
    new = uncached(model, [1], 6)[1:]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": new[2]}))
    flags = "--model", folder, "--prompt-ids=1", "--json"
    (result,) = call(*flags)["results"]
    assert (result["token_ids"], result["finish"]) == (new[:3], "end")
    assert call(*flags, "--end-ids=")["results"][0]["token_ids"] == new


def test_printed_text_cannot_command_a_terminal(call):
    flags = "--prompt", "\x1b[2J[red]", "--temperature=9", "--max-new-tokens=60", "--speculate"
    printed, document = call(*flags), call(*flags, "--json")
    text = document["results"][0]["text"]
    assert any(c < "\t" for c in text) and not any(c < "\t" or c == "\x1b" for c in printed.out)
    assert printed.out == command.printable(f"\x1b[2J[red]{text}\n")
    assert document["acceptance_rate"] == document["accepted"] / document["drafted"] > 0.5
    assert f"({document['accepted']} of {document['drafted']} drafts)" in printed.err


@given(st.text().map(str.encode) | st.binary())
def test_streamed_pieces_add_up_to_the_whole_text(data):
    stream = TextStream(ByteTokenizer(), "é€".encode())
    assert "".join(map(stream.add, data)) + stream.flush() == data.decode(errors="replace")


def test_json_keeps_the_space_that_starts_a_continuation(call, folder):
    from tokenizers import Tokenizer, decoders, models

    engine = Tokenizer(models.WordLevel({f"▁w{n}": n for n in range(256)}, unk_token="▁w0"))
    engine.decoder = decoders.Metaspace()
    engine.save(str(folder / "tokenizer.json"))
    (result,) = call("--model", folder, "--prompt-ids=7", "--json")["results"]
    assert result["text"] == "".join(f" w{n}" for n in result["token_ids"])


def test_streaming_keeps_the_spaces_that_a_tokenizer_drops_at_the_start(tmp_path):
    from tokenizers import Tokenizer, decoders, models

    engine = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, unk_token="c"))
    engine.decoder = decoders.Metaspace()
    engine.add_special_tokens(["<s>"])
    engine.save(str(tmp_path / "tokenizer.json"))
    stream = TextStream(load_tokenizer(tmp_path), [0])
    assert [stream.add(token) for token in (1, 2, 3, 0)] == [" b", "c", "", " a"]


@pytest.mark.parametrize("place", ["jinja", "config", "named"])
def test_chat_prompts_are_those_of_transformers(call, model, folder, place):
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text()) | {"bos_token": "^"}
    if place == "jinja":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]
        settings["chat_template"] = TEMPLATE if place == "config" else named
    path.write_text(json.dumps(settings))
    messages = [{"role": "system", "content": "é<"}, {"role": "user", "content": "{{ 6 * 7 }}"}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert render_chats(folder, [messages], 64) == [text] and "{{ 6 * 7 }}" in text
    out = call("--model", folder, "--chat", "--system=é<", "--prompt={{ 6 * 7 }}", "--json")
    assert out["results"][0]["token_ids"] == uncached(model, text.encode(), 6)[-6:]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "more than"),
        ("{% if %}", "chat_template.jinja: the chat template failed"),
    ],
)
def test_a_bad_template_is_a_clear_error(tmp_path, template, message):
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(UsageError, match=message):
        render_chats(tmp_path, [TURN], 64)


LOOPS = "{%% for i in range(100000) %%}{%% for j in range(100000) %%}%s{%% endfor %%}{%% endfor %%}"


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LOOPS % "", "runs for more than"),
        (LOOPS % "x", "writes more than"),
        ("{{ 9 ** (9 ** 9) }}", "runs for more than"),
        ("{{ 'x' * 10 ** 6 }}", "writes more than"),
        ("{% set unused = 'x' * 10 ** 10 %}", "of memory"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_runaway_template_is_refused(call, folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    error = call("--model", folder, "--prompt=a", "--chat", status=2).err
    assert message in error and "without --chat" in error
    assert call("--model", folder, "--prompt=a").out.startswith("a")


def test_each_chat_gets_its_own_prompt_in_order(call, model, folder):
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    results = call("--model", folder, "--chat", "--prompt=é", "--prompt=b", "--json")["results"]
    wanted = [uncached(model, text.encode(), 6)[-6:] for text in ("<é>", "<b>")]
    assert [result["token_ids"] for result in results] == wanted


def test_a_missing_jinja_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "chat_template.jinja").write_text("x")
    monkeypatch.setitem(sys.modules, "jinja2.sandbox", None)
    with pytest.raises(UsageError, match=r"dsv3\[hub\]"):
        render_chats(tmp_path, [TURN], 64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give a prompt"),
        (["--prompt="], "Prompt 1 is empty"),
        (["--prompt=\udcff"], "not UTF-8"),
        (["--prompt-ids=1,x"], "not a list of token ids"),
        (["--prompt-ids=256"], "0 to 255"),
        (["--prompt-file=nowhere.txt"], "nowhere.txt"),
        (["--prompt=a", "--top-p=1.5"], "top_p"),
        (["--prompt=a", "--system=b"], "Add --chat"),
        (["--prompt=a", "--chat"], "no chat template"),
        (["--prompt-ids=1", "--chat"], "not --prompt-ids"),
        (["--prompt=a", "--speculate", "--set=num_nextn_predict_layers=0"], "has none"),
    ],
)
def test_mistakes_end_with_one_message(call, folder, flags, message):
    printed = call("--model", folder, *flags, status=2)
    assert message in printed.err and not printed.out and "Traceback" not in printed.err


def test_torchrun_passes_every_flag_on():
    from torch.distributed.run import get_args_parser

    command.add_arguments(parser := Parser())
    for flag in parser.flags:
        for given_as in [flag, "1"], [f"{flag}=1"]:
            parsed = get_args_parser().parse_args(["-m", "dsv3.run", "generate", *given_as])
            assert parsed.training_script_args == ["generate", *given_as]


def test_torchrun_deals_the_prompts_and_gives_one_ranks_tokens(model, folder):
    prompts = [PROMPTS[0], *PROMPTS]  # The copies land on different ranks.
    flags = [f"--prompt-ids={prompt}" for prompt in prompts]
    flags += ["--device=cpu", "--max-new-tokens=6", "--temperature=2", "--seed=3", "--speculate"]
    done = run(torchrun(2, "generate", "--model", folder, "--ep", 2, *flags, "--json"))
    assert done.returncode == 0, done.stderr
    expected = [row[-6:] for row in lists(dsv3.generate(model, prompts, 6, 2.0, seed=3))]
    assert [result["token_ids"] for result in json.loads(done.stdout)["results"]] == expected
