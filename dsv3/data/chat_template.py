"""A folder's chat template. It is a stranger's program, so `chat_sandbox` runs it."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dsv3.data import chat_sandbox
from dsv3.data.tokenizer import optional_object, tokenizer_settings
from dsv3.errors import UsageError, require
from dsv3.files import read_text

Messages = Sequence[Mapping[str, Any]]
PLACES = "chat_template.jinja or tokenizer_config.json"
MAX_GROWTH = 2**20  # How many characters a template may add to the messages.


class TemplateError(Exception):
    """The template raised an error, or passed a limit. The message is the cause alone."""


@dataclass(frozen=True)
class ChatTemplate:
    path: Path
    sources: dict[str, str]  # "default", and "tool_use" where the folder has one for tools.
    special: dict[str, Any]  # The text of `bos_token` and its like.
    end_ids: list[int]  # The tokens at which the folder's configs end a reply.

    def fingerprint(self) -> str:
        return json.dumps([self.sources, self.special, self.end_ids], sort_keys=True)


def find_template(folder: Path) -> ChatTemplate | None:
    settings = tokenizer_settings(folder)
    path, sources = _sources(folder, settings)
    if "default" not in sources:
        return None
    special = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    end_ids = []
    for name in "generation_config.json", "config.json":
        with suppress(UsageError):  # Whatever needs the file refuses it.
            ids = optional_object(folder / name).get("eos_token_id")
            end_ids += [n for n in (ids if isinstance(ids, list) else [ids]) if type(n) is int]
    return ChatTemplate(path, sources, special, sorted(set(end_ids)))


def _sources(folder: Path, settings: Mapping[str, Any]) -> tuple[Path, dict[str, str]]:
    if (path := folder / "chat_template.jinja").exists():
        files = {"default": path, "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
        return path, {name: read_text(file) for name, file in files.items() if file.exists()}
    path, source = folder / "tokenizer_config.json", settings.get("chat_template")
    if source is None:
        path = folder / "chat_template.json"
        source = optional_object(path).get("chat_template")
    named = [("default", source)]
    if isinstance(source, list):
        named = [(str(e.get("name")), e.get("template")) for e in source if isinstance(e, dict)]
    return path, {name: text for name, text in named if isinstance(text, str)}


class Renderer:
    """Renders chats one at a time, in a process that starts with the first and ends on exit."""

    def __init__(self, template: ChatTemplate, growth: int = MAX_GROWTH) -> None:
        self.template, self.growth = template, growth
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.communicate()

    def __call__(self, messages: Messages, prompt: bool, **variables: Any) -> str:
        """The text of `messages`, followed by the generation prompt if `prompt`."""
        sources = self.template.sources
        name = "tool_use" if variables.get("tools") and "tool_use" in sources else "default"
        lines: list[Any] = [
            [name, variables | {"messages": messages, "add_generation_prompt": prompt}]
        ]
        if not self.process:
            require("jinja2.sandbox", "hub", "A chat template")
            command, pipe = [sys.executable, "-P", chat_sandbox.__file__], subprocess.PIPE
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
            lines.insert(0, [sources, self.template.special, self.growth])
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):  # The missing answer tells of it.
            self.process.stdin.writelines(f"{json.dumps(line)}\n".encode() for line in lines)
            self.process.stdin.flush()
        if not (line := self.process.stdout.readline()).endswith(b"\n"):
            process, self.process = self.process, None
            raise TemplateError(_cause_of_death(process))
        if "error" in (answer := json.loads(line)):
            raise TemplateError(answer["error"])
        return answer["text"]


def _cause_of_death(process: subprocess.Popen[bytes]) -> str:
    said = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode == -signal.SIGPROF:
        return f"it runs for more than {chat_sandbox.MAX_SECONDS} s"
    return said or f"exit status {process.returncode}"
