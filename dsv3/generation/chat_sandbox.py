"""A script that renders a chat template in jinja's sandbox, with limits on time and memory.

It is a process of its own because nothing else can stop one long operation, such as `9 ** 9 ** 9`.
It imports nothing of dsv3, so that it starts quickly. JSON comes in and goes out.
"""

import json
import re
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

MAX_SECONDS = 1  # Of CPU time for each chat, so that a busy machine refuses no sound template.
MAX_BYTES = 2**30
# These tags mark the assistant's text for training, and change nothing in it.
_MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def main() -> None:
    source, special, chats, growth = json.load(sys.stdin)
    sandbox, texts = _sandbox(), []
    with suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process.
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    try:
        source = _MARKS.sub(lambda mark: mark[1] + ("endif" if mark[2] else "if true"), source)
        template = sandbox.from_string(source)  # This already computes its constants.
        for messages in chats:
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            given = {"messages": messages, "add_generation_prompt": True, **special}
            limit = growth + 2 * sum(len(message["content"]) for message in messages)
            texts.append(_render(template, given, limit))
    except MemoryError:
        sys.exit(f"it needs more than {MAX_BYTES // 2**30} GiB of memory")
    except Exception as error:  # A template can raise anything.
        sys.exit(str(error)[:1000])
    signal.setitimer(signal.ITIMER_PROF, 0)
    json.dump(texts, sys.stdout)


def _render(template: Any, given: dict[str, Any], limit: int) -> str:
    pieces, length = [], 0
    for piece in template.generate(given, tools=None, documents=None):
        pieces.append(piece)
        if (length := length + len(piece)) > limit:
            _refuse(f"it writes more than {limit:,} characters")
    return "".join(pieces)


def _sandbox() -> Any:
    """With the options and the helpers that transformers gives its templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox: Any = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


if __name__ == "__main__":
    main()
