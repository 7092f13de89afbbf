"""Which tokens of a conversation are scored, under templates of every style."""

import json
import warnings

import pytest
import transformers

from dsv3.data.batches import load_data
from dsv3.data.chat_template import find_template
from dsv3.data.tokenizer import load_tokenizer
from dsv3.errors import UsageError
from tests.data.chats import (
    LAST_THINKS,
    PLAIN,
    assistant,
    call,
    conversations,
    marked,
    read,
    template,
    tool,
    user,
    write_chat_tokenizer,
)
from tests.data.files import write

TWO_TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
THINKS = [user("Q1"), assistant("A1", reasoning_content="R1")]
THINKS += [user("Q2"), assistant("A2", reasoning_content="R2")]
INLINE = [user("Q"), assistant("<think>\nR\n</think>\n\nA")]
CALLS = [user("Q"), assistant(None, tool_calls=[call("f", x=1)])]
STRIPS = "{{ m.content.split('</think>')[-1] }}"
SWITCHED = "{{ '<think>' if thinking else '</think>' }}"


@pytest.fixture
def folder(tmp_path):
    return write_chat_tokenizer(tmp_path / "model")


@pytest.mark.filterwarnings("error")
def test_ids_and_mask_are_those_of_transformers(folder):
    records, theirs = conversations(12), transformers.AutoTokenizer.from_pretrained(folder)
    rows, _ = read(folder, records)
    for record, ((ids, scored),) in zip(records, rows.rows(0, 12, None), strict=True):
        options = {"tools": record.get("tools"), "return_assistant_tokens_mask": True}
        wanted = theirs.apply_chat_template(record["messages"], return_dict=True, **options)
        assert ids.tolist() == wanted["input_ids"]
        assert scored.tolist() == wanted["assistant_masks"]


STYLES = {
    "earlier reasoning is dropped": (
        LAST_THINKS,
        {"messages": THINKS},
        [
            "<user>Q1<assistant>«<think>R1</think>A1</s>»",
            "<user>Q1<assistant>A1</s><user>Q2<assistant>«<think>R2</think>A2</s>»",
        ],
        "take several sequences",
    ),
    "the prompt opens reasoning that the turn drops": (
        template(STRIPS, "<think>{{ '\\n' }}"),
        {"messages": INLINE},
        ["<user>Q<assistant><think>\n«R\n</think>\n\nA</s>»"],
        None,
    ),
    "and the reasoning is also the answer": (
        template(STRIPS, "<think>"),
        {"messages": [user("Q"), assistant("4", reasoning="4")]},
        ["<user>Q<assistant><think>«4</think>4</s>»"],
        None,
    ),
    "the prompt opens reasoning that the record lacks": (
        template(STRIPS, "<think>"),
        {"messages": TWO_TURNS},
        ["<user>Q1<assistant>«A1</s>»<user>Q2<assistant>«A2</s>»"],
        "a turn without reasoning",
    ),
    "the turn leaves its reasoning empty": (
        template("<think></think>{{ m.content }}", "<think>"),
        {"messages": THINKS[:2]},
        ["<user>Q1<assistant><think>«R1</think>A1</s>»"],
        None,
    ),
    "reasoning is off": (
        template("</think>" + STRIPS, SWITCHED),
        {"messages": THINKS[:2]},
        ["<user>Q1<assistant></think>«A1</s>»"],
        "reasoning that the chat template leaves out",
    ),
    "the record turns it on": (
        template("</think>" + STRIPS, SWITCHED),
        {"messages": THINKS[:2], "chat_template_kwargs": {"thinking": True}},
        ["<user>Q1<assistant><think>«R1</think>A1</s>»"],
        None,
    ),
    "a plain answer has a prompt of its own": (
        template("</think>{{ m.content }}", "{{ '</think>' if thinking is false else '<think>' }}"),
        {"messages": TWO_TURNS[:2]},
        ["<user>Q1<assistant></think>«A1</s>»"],
        None,
    ),
    "the turn changes the text before it": (
        template("{{ m.content }}", head="{{ messages | length }}"),
        {"messages": TWO_TURNS},
        ["1<user>Q1<assistant>«A1</s>»", "3<user>Q1<assistant>A1</s><user>Q2<assistant>«A2</s>»"],
        "take several sequences",
    ),
    "the next turn's header ends a turn": (
        template("{{ m.content }}", end=""),
        {"messages": TWO_TURNS},
        ["<user>Q1<assistant>«A1<user>»Q2<assistant>«A2<user>»"],
        None,
    ),
    "nothing ends a turn": (
        template("{{ m.content }}", end="."),
        {"messages": TWO_TURNS[:2]},
        ["<user>Q1<assistant>«A1.»"],
        "writes no end token",
    ),
    "arguments must be text": (
        template("{% set f = m.tool_calls[0].function %}{{ m.content }}{{ f.name + f.arguments }}"),
        {"messages": CALLS},
        ['<user>Q<assistant>«f{"x": 1}</s>»'],
        None,
    ),
    "no content is not the word None": (
        template("{{ m.content }}{{ m.tool_calls[0].function.name }}"),
        {"messages": CALLS},
        ["<user>Q<assistant>«f</s>»"],
        None,
    ),
    "a call is written only without content, and the reasoning names its tool": (
        template(
            "{% if m.content is none %}<call>{{ m.tool_calls[0].function.name }}{% endif %}",
            "<think>",
        ),
        {"messages": [user("Q"), assistant("", reasoning="Use find.", tool_calls=[call("find")])]},
        ["<user>Q<assistant><think>«Use find.</think><call>find</s>»"],
        None,
    ),
    "a call is dropped beside content that names its tool": (
        template("{{ m.content }}"),
        {"messages": [user("Q"), assistant("I will find it.", tool_calls=[call("find")])]},
        ["<user>Q<assistant>«I will find it.</s>»"],
        "tool calls or messages that the chat template leaves out",
    ),
    "a call is written by its id, and is in OpenAI's older form": (
        template("{{ m.tool_calls[0].id }}"),
        {"messages": [user("Q"), assistant("", function_call={"name": "find"})]},
        ["<user>Q<assistant>«functions.find:0</s>»"],
        None,
    ),
    "inline reasoning would follow the template's own empty pair": (
        template("<think>{{ m.reasoning_content }}</think>{{ m.content }}"),
        {"messages": INLINE},
        ["<user>Q<assistant>«<think>R\n</think>A</s>»"],
        None,
    ),
    "an answer only mentions the closing tag": (
        template("<think></think>{{ m.content }}"),
        {"messages": [user("Q"), assistant("End with </think> then.")]},
        ["<user>Q<assistant>«<think></think>End with </think> then.</s>»"],
        None,
    ),
    "tools are ignored": (
        PLAIN.replace("if tools", "if false"),
        {"messages": TWO_TURNS[:2], "tools": [tool("find")]},
        ["<user>Q1<assistant>«A1</s>»"],
        "tools, tool calls or messages that the chat template leaves out",
    ),
    "a greeting has no prompt": (
        template("{{ m.content }}", head="{{ messages[0].role[:0] }}"),
        {"messages": TWO_TURNS[1:]},
        ["<assistant>A1</s><user>Q2<assistant>«A2</s>»"],
        "That turn is not scored",
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_each_turn_is_scored_after_the_prompt_that_asks_for_it(folder, style):
    source, record, wanted, remark = STYLES[style]
    (folder / "chat_template.jinja").write_text(source)
    header = load_tokenizer(folder).encode("<user>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *header]}))
    with warnings.catch_warnings(record=True, action="always") as said:
        assert marked(folder, [record]) == [f"<s>{text}" for text in wanted]
    assert [remark in str(w.message) and "line 1" in str(w.message) for w in said] == (
        [True] if remark else []
    )


@pytest.mark.filterwarnings("error")
def test_other_forms_of_a_conversation_read_alike(folder):
    parts = [{"type": "text", "text": "Q"}, {"type": "text", "text": "1"}]
    sharegpt = [{"from": "human", "value": "Q1"}, {"from": "gpt", "value": "A1"}]
    records = [
        {"conversations": sharegpt, "id": 7, "system": "", "tools": ""},
        {"messages": [user(parts), assistant("A1", tool_calls=None)], "text": None, "tools": None},
        {"messages": json.dumps(TWO_TURNS[:2])},
        {
            "messages": [
                {"role": "User", "content": "Q1"},
                assistant("A1", tool_calls=[]),
                user("?"),
            ]
        },
        {"prompt": TWO_TURNS[:1], "completion": TWO_TURNS[1:2]},
    ]
    assert marked(folder, records) == ["<s><user>Q1<assistant>«A1</s>»"] * 5


def test_sharegpts_system_tools_and_calls_are_rendered(folder):
    said = [("human", "Q"), ("function_call", '{"name": "f", "arguments": {"x": 1}}')]
    said += [("observation", "2"), ("gpt", "A")]
    turns = [{"from": role, "value": text} for role, text in said]
    assert marked(
        folder, [{"conversations": turns, "system": "S", "tools": '[{"name": "f"}]'}]
    ) == [
        '<s><tools>[{"name": "f"}]<system>S<user>Q<assistant>«<call>f{"x": 1}</s>»'
        "<tool>2<assistant>«A</s>»"
    ]


def test_turns_of_weight_0_and_those_of_a_prompt_are_context(folder):
    weighed = [user("Q1"), assistant("A1", weight=0), *TWO_TURNS[2:]]
    records = [{"messages": weighed}, {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}]
    assert (
        marked(folder, records) == ["<s><user>Q1<assistant>A1</s><user>Q2<assistant>«A2</s>»"] * 2
    )


def test_text_and_completions_win_over_messages(folder):
    records = [{"text": "a b"}, {"prompt": "a", "completion": " b"}]
    records = [record | {"messages": TWO_TURNS} for record in records]
    assert marked(folder, records) == ["«a b</s>»", "a« b</s>»"]


def test_a_token_that_holds_any_of_the_reply_is_scored(folder):
    source = PLAIN.replace("<{{ m.role }}>", "{{ m.role }}: ").replace("<assistant>", "assistant: ")
    (folder / "chat_template.jinja").write_text(source)
    record = {"messages": [user("Q"), assistant("dog é"), user("é"), assistant("fox")]}
    assert marked(folder, [record]) == [
        "<s>user: Qassistant:« dog é</s>»user: éassistant:« fox</s>»"
    ]


def test_another_template_is_not_served_stale_tokens(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, text in load_tokenizer("bytes").files.items():
        (folder / name).write_text(text)
    path = write(tmp_path / "a.jsonl", [{"messages": TWO_TURNS[:2]}])
    for end in "!", "?":
        (folder / "chat_template.jinja").write_text(template("{{ m.content }}", end=end))
        assert marked(folder, path) == [f"<user>Q1<assistant>«A1{end}»"]


def test_a_conversation_is_held_out_with_all_its_sequences(folder):
    (folder / "chat_template.jinja").write_text(LAST_THINKS)
    path = write(folder / "a.jsonl", [{"messages": THINKS}] * 41)
    options = {"seq_len": 64, "vocab_size": 304, "template": find_template(folder)}
    with pytest.warns(UserWarning, match="41 of 41 records take several"):
        train, held_out = load_data(path, None, load_tokenizer(folder), **options)
    assert (len(train), len(held_out)) == (78, 4)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": "hello"}, '"messages" must be a list'),
        ({"messages": []}, '"messages" is empty'),
        ({"Messages": TWO_TURNS}, "Did you mean messages"),
        ({"messages": [user("Q"), 5]}, "message 2.*must be an object"),
        ({"messages": [{"content": "Q"}]}, 'message 1.*no "role"'),
        ({"messages": [{"role": "user", "text": "Q"}]}, 'message 1.*no "content"'),
        ({"messages": [{"role": "asistant", "content": "A"}]}, "Did you mean assistant"),
        ({"messages": [user(5)]}, '"content" must be a string, not 5'),
        ({"messages": [user([{"type": "image"}])]}, "only text can be read"),
        ({"messages": [user("\ud83d")]}, "half a character"),
        ({"messages": [assistant("", tool_calls=[{}])]}, 'needs a "name"'),
        ({"messages": [assistant("A", weight=0.5)]}, "must be 0 or 1"),
        ({"messages": TWO_TURNS, "chat_template_kwargs": {"tools": 5}}, '"tools" must be a list'),
        ({"messages": TWO_TURNS, "tools": "[{"}, '"tools" must be a list.*not valid'),
        ({"messages": TWO_TURNS, "chat_template_kwargs": {"messages": []}}, "can't set messages"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(folder, record, cause):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 2: .*{cause}"):
        read(folder, [{"text": "fine"}, record])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("\n{% if %}", "in its line 2"),
        ("{{ 9 ** (9 ** 9) }}", "runs for more than"),
        (template("{{ m.content }}", "Say:"), "does not follow its generation prompt.*'Say:'"),
    ],
)
def test_a_failing_template_is_refused_with_the_record_that_it_fails_on(folder, source, cause):
    (folder / "chat_template.jinja").write_text(source)
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 2: .*chat_template\.jinja.*{cause}"):
        read(folder, [{"text": "fine"}, {"messages": TWO_TURNS}])


def test_only_a_conversation_needs_a_template(folder):
    (folder / "chat_template.jinja").unlink()
    assert marked(folder, [{"text": "a"}]) == ["«a</s>»"]
    with pytest.raises(UsageError, match=r"line 1: a conversation needs a chat template"):
        read(folder, [{"messages": TWO_TURNS}])


def test_records_with_nothing_scored_are_counted(folder):
    records = [{"messages": TWO_TURNS}, {"messages": TWO_TURNS[:1]}, {"text": " "}]
    with pytest.warns(UserWarning, match="2 of 3 records have nothing scored.*line 2"):
        rows, _ = read(folder, records)
    assert len(rows) == 1
    assert rows.counts == {"records": 3, "cut_records": 0, "unscored_records": 2}
    with pytest.raises(UsageError, match="needs a turn of the assistant's"):
        read(folder, records[1:])
