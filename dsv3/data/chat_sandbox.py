"""A script that renders a chat template in jinja's sandbox, with limits on time and memory.

It is a process of its own because nothing else can stop one long operation, such as `9 ** 9 ** 9`.
It imports nothing of dsv3, so that it starts quickly. It reads the templates as a line of JSON, and
then answers each further line with one of its own.
"""

import json
import re
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

MAX_SECONDS = 1  # Of CPU time for each chat, so that a busy machine refuses no sound template.
MAX_BYTES = 2**30
# These tags mark the assistant's text for training, and change nothing in it.
_MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def main() -> None:
    sources, special, growth = json.loads(sys.stdin.readline())
    sandbox = _sandbox()
    with suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process.

    @cache
    def compiled(name: str) -> Any:
        text = _MARKS.sub(lambda mark: mark[1] + ("endif" if mark[2] else "if true"), sources[name])
        return sandbox.from_string(text)  # This already computes its constants.

    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            name, given = json.loads(line)
            given = {"tools": None, "documents": None} | special | given
            answer = {"text": _render(compiled(name), given, growth + 4 * len(line))}
        except MemoryError:
            answer = {"error": f"it needs more than {MAX_BYTES // 2**30} GiB of memory"}
        except Exception as error:  # A template can raise anything.
            place = f", in its line {error.lineno}" if hasattr(error, "lineno") else ""
            answer = {"error": str(error)[:1000] + place}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


def _render(template: Any, given: dict[str, Any], limit: int) -> str:
    pieces, length = [], 0
    for piece in template.generate(given):
        pieces.append(piece)
        if (length := length + len(piece)) > limit:
            _refuse(f"it writes more than {limit:,} characters")
    text = "".join(pieces)
    text.encode()  # Half a character can't be tokenised.
    return text


def _sandbox() -> Any:
    """With the options and the helpers that transformers gives its templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox: Any = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, ensure_ascii=False, **how: json.dumps(
        x, ensure_ascii=ensure_ascii, **how
    )
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


if __name__ == "__main__":
    main()
