"""A folder's chat template. It is a stranger's program, so `chat_sandbox` runs it."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dsv3.data.tokenizer import optional_object, tokenizer_settings
from dsv3.errors import require
from dsv3.files import file_error, read_text
from dsv3.generation import chat_sandbox

Messages = Sequence[Mapping[str, str]]


def render_chats(folder: Path, chats: Sequence[Messages], positions: int) -> list[str]:
    """For each chat, the text that asks for the assistant's reply, start token and all.

    How much the template may add to the messages follows from the model's `positions`.
    """
    growth = min(max(8 * positions, 2**16), 2**20)  # In characters.
    settings = tokenizer_settings(folder)
    path, source = _template(folder, settings)
    special = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    require("jinja2.sandbox", "hub", "A chat template")
    done = subprocess.run(
        [sys.executable, "-P", chat_sandbox.__file__],
        input=json.dumps([source, special, chats, growth]).encode(),
        capture_output=True,
        check=False,
    )
    if done.returncode == 0:
        return json.loads(done.stdout)
    cause = done.stderr.decode(errors="replace").strip() or f"exit status {done.returncode}"
    if done.returncode == -signal.SIGPROF:
        cause = f"it runs for more than {chat_sandbox.MAX_SECONDS} s"
    fix = "Write the prompt out, without --chat."
    raise file_error(path, f"the chat template failed ({cause}). {fix}")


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
