"""Reasons to save and stop, noted for the end of the step: signals, and output that is lost."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from typing import Any, Self, TextIO

from dsv3.cli.output import discard, signal_for, speaks

ECHO_SECONDS = 1  # A launcher passes on a signal that the terminal has already delivered.
# A lost terminal, and the warnings of job schedulers. Under nohup, say, they stay ignored.
_IF_FATAL = [n for n in signal.Signals if n.name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")]


class Signals(ExitStack):
    """Inside, `number` becomes that of the first signal. A write that fails counts as one."""

    def __enter__(self) -> Self:
        self.number, self.time = 0, 0.0
        fatal = [number for number in _IF_FATAL if signal.getsignal(number) == signal.SIG_DFL]
        for number in signal.SIGINT, signal.SIGTERM, *fatal:
            self.callback(signal.signal, number, signal.signal(number, self._note))
        self.stdout = _Guarded(sys.stdout, self._note)
        self.enter_context(redirect_stdout(self.stdout))
        self.enter_context(redirect_stderr(_Guarded(sys.stderr, self._note)))
        return self

    def _note(self, number: int, _: object = None) -> None:
        if not self.number:
            self.number, self.time = number, time.monotonic()
            if speaks():  # `print` may be what was interrupted.
                with suppress(OSError):
                    os.write(2, b"\nSaving after this step. Ctrl-C now stops without saving.\n")
        elif number == signal.SIGINT and time.monotonic() > self.time + ECHO_SECONDS:
            raise KeyboardInterrupt


class _Guarded:
    """A stream that, once a write fails, calls `note` with a signal and discards its text."""

    def __init__(self, stream: TextIO, note: Callable[[int], None]) -> None:
        self.stream, self.note = stream, note
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            self.error = error
            discard(self.stream)
            self.note(signal_for(error))
