"""A folder's chat template. It is a stranger's program, so it runs in jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from dsv3.data.tokenizer import optional_object, tokenizer_settings
from dsv3.errors import require
from dsv3.files import file_error, read_text

MAX_GROWTH = 2**20  # Characters that a template may add to the messages.
# These tags mark the assistant's text for training, and change nothing in it.
_MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def render_chat(folder: Path, messages: Sequence[Mapping[str, str]]) -> str:
    """The text that asks for the assistant's reply to `messages`, start token and all."""
    settings = tokenizer_settings(folder)
    path, source = _template(folder, settings)
    special = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    source = _MARKS.sub(lambda mark: mark[1] + ("endif" if mark[2] else "if true"), source)
    sandbox, text = _sandbox(), ""
    limit = MAX_GROWTH + sum(len(message["content"]) for message in messages)
    try:
        given = {"messages": messages, "add_generation_prompt": True, **special}
        for piece in sandbox.from_string(source).generate(given, tools=None, documents=None):
            if len(text := text + piece) > limit:
                _refuse(f"it writes more than {limit:,} characters")
    except Exception as error:  # A template can raise anything.
        cause = f"the chat template failed ({error}). Write the prompt out, without --chat."
        raise file_error(path, cause) from None
    return text


def _template(folder: Path, settings: Mapping[str, Any]) -> tuple[Path, str]:
    if (path := folder / "chat_template.jinja").exists():
        return path, read_text(path)
    path, source = folder / "tokenizer_config.json", settings.get("chat_template")
    if source is None:
        path = folder / "chat_template.json"
        source = optional_object(path).get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict))
        source = next((e.get("template") for e in named if e.get("name") == "default"), None)
    if not isinstance(source, str):
        raise file_error(
            folder,
            "there is no chat template, in chat_template.jinja or tokenizer_config.json. "
            "Leave out --chat to continue the prompt as it is.",
        )
    return path, source


def _sandbox() -> Any:
    """With the options and the helpers that transformers gives its templates."""
    sandbox = require("jinja2.sandbox", "hub", "A chat template").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
