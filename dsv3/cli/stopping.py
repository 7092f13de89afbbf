"""SIGTERM and Ctrl-C, noted for the end of the step."""

import os
import signal
import time
from contextlib import suppress
from typing import Self

from dsv3.cli.output import speaks

ECHO_SECONDS = 1  # A launcher passes on a signal that the terminal has already delivered.


class Signals:
    def __enter__(self) -> Self:
        self.number, self.time = 0, 0.0
        self.before = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self.number:
            self.number, self.time = number, time.monotonic()
            if speaks():  # `print` may be what was interrupted.
                with suppress(OSError):
                    os.write(2, b"\nSaving after this step. Ctrl-C now stops without saving.\n")
        elif number == signal.SIGINT and time.monotonic() > self.time + ECHO_SECONDS:
            raise KeyboardInterrupt
