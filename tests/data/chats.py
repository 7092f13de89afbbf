"""Chat templates in the styles that are published, conversations, and folders that hold both."""

import json
import random

import tokenizers

from dsv3.data.batches import Loader
from dsv3.data.chat_template import find_template
from dsv3.data.tokenizer import load_tokenizer
from tests.checkpoint.folders import our_folder
from tests.data.files import write
from tests.test_tokenizer import write_bpe

_TOOLS = "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
_CALLS = (
    "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endif %}"
)


def template(reply, prompt="", end="</s>", head=""):
    """`reply` writes the assistant's message `m`, and `prompt` ends the generation prompt."""
    return (
        _TOOLS + head + "{% for m in messages %}<{{ m.role }}>"
        "{% if m.role == 'assistant' %}{% generation %}" + reply + end + "{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>" + prompt + "{% endif %}"
    )


PLAIN = template(
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}" + _CALLS
)
# As Qwen3's: only the last turn keeps its reasoning.
LAST_THINKS = template(
    "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *arguments):
    properties = {argument: {"type": "string"} for argument in arguments}
    return {"type": "function", "function": {"name": name, "parameters": properties}}


def conversations(count):
    """Of one to three turns and many lengths. Some have a system message, reasoning or tools."""
    draw, records = random.Random(0), []

    def words():
        known = ["the", "quick", "brown", "fox", "über", "世界", "dog,", "\n"]
        return " ".join(draw.choices(known, k=draw.randint(1, 6)))

    for number in range(count):
        messages = [{"role": "system", "content": words()}] * (number % 2)
        for _ in range(1 + number % 3):
            thinks = {"reasoning_content": words()} if draw.random() < 0.5 else {}
            messages += [user(words()), assistant(words(), **thinks)]
        records.append({"messages": messages})
        if number % 4 == 3:
            asks = assistant("", tool_calls=[call("find", city=words())])
            messages[-1:] = [asks, {"role": "tool", "content": words()}, messages[-1]]
            records[-1]["tools"] = [tool("find", "city")]
    return records


def write_chat_tokenizer(folder, source=PLAIN):
    write_bpe(folder, bos_token="<s>", tokenizer_class="PreTrainedTokenizerFast")
    engine = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    engine.no_truncation()
    engine.add_special_tokens(["<user>", "<assistant>", "<tool>"])
    engine.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source)
    return folder


def chat_model(folder, source=PLAIN, **changes):
    vocab_size = load_tokenizer(write_chat_tokenizer(folder, source)).vocab_size
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": 512, "eos_token_id": 1}
    return write_chat_tokenizer(our_folder(folder, **sizes | changes), source)


def read(folder, data, seq_len=400, pack=False):
    """The rows of `data`, a path or records, and the tokenizer."""
    path = write(folder.parent / "a.jsonl", data) if isinstance(data, list) else data
    tokenizer = load_tokenizer(folder)
    return Loader(tokenizer, seq_len, 1000, find_template(folder), pack).load(path)[0], tokenizer


def marked(folder, data, **options):
    """The text of each record in each row, with what is scored in «»."""
    (rows, tokenizer), texts = read(folder, data, **options), []
    for pieces in rows.rows(0, len(rows), None):
        for ids, scored in pieces:
            edges = [n for n in range(1, len(ids)) if scored[n] != scored[n - 1]]
            runs = zip([0, *edges], [*edges, len(ids)], strict=True)
            spelt = [(tokenizer.spell(ids[a:b]), scored[a]) for a, b in runs]
            texts.append("".join(f"«{text}»" if on else text for text, on in spelt))
    return texts


def write_parquet(path, records, **options):
    import pyarrow
    import pyarrow.parquet

    keys = dict.fromkeys(key for record in records for key in record)
    table = pyarrow.table({key: [record.get(key) for record in records] for key in keys})
    pyarrow.parquet.write_table(table, path, **options)
    return path


def as_strings(record):
    return {key: json.dumps(value) for key, value in record.items()}
