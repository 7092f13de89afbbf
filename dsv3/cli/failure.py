"""How a command ends when something goes wrong: the first error is shown, and only that one."""

import errno
import os
import re
import sys
import traceback
from pathlib import Path
from typing import TextIO

from dsv3.cli.output import discard, signal_for
from dsv3.errors import NotFiniteError, UsageError
from dsv3.files import brief, printable

_LOST_PEER = re.compile("timed out|wait timeout|connection (closed|reset)|broken pipe", re.I)
_NO_MEMORY = re.compile("can't allocate memory|Cannot allocate memory|out of memory|bad_alloc")


def report(error: BaseException) -> int:
    """Show `error`, unless another rank on this machine failed first, and give the exit status."""
    ranks = int(os.getenv("WORLD_SIZE", "1"))
    message, status = _describe(error, f"rank {os.getenv('RANK')}: " if ranks > 1 else "")
    _print_if_first(message)
    _write(sys.stdout, "")
    if ranks > 1:  # An orderly exit would wait for collectives that may never finish.
        os._exit(status)
    return status


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    by_torch = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return by_torch or isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM


def _describe(error: BaseException, rank: str) -> tuple[str, int]:
    causes = [error]
    while causes[-1].__cause__:  # torch's pipeline stages wrap what a layer raises.
        causes.append(causes[-1].__cause__)
    for cause in causes:
        if isinstance(cause, UsageError | NotFiniteError):
            return f"error: {printable(cause)}", 2 if isinstance(cause, UsageError) else 1
        if is_out_of_memory(cause):
            detail = printable(cause).partition("\n")[0] or type(cause).__name__
            return (
                f"error: {rank}out of memory. Use a shorter --seq-len, a smaller batch or "
                f"--micro-batch-size, or a smaller model; `dsv3 memory` sizes a run. ({detail})"
            ), 2
    if isinstance(error, BrokenPipeError):  # The reader has had enough, as `head` does.
        return "", 128 + signal_for(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 130
    if isinstance(error, OSError) and error.errno:
        return f"error: {rank}{printable(error)}", 2
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        return f"error: this locale can't spell {brief(error.object)}. Set PYTHONUTF8=1.", 2
    if rank and isinstance(error, RuntimeError) and _LOST_PEER.search(str(causes[-1])):
        return (
            f"error: {rank}another rank stopped answering. If it failed, its own error is on its "
            f"machine; if it is only slow, raise --timeout. ({printable(causes[-1])})"
        ), 1
    return f"error: {rank}failed.\n{''.join(traceback.format_exception(error))}", 1


def _print_if_first(message: str) -> None:
    # torchrun gives each rank this file, in a folder of its own beside the others'.
    own = Path(os.getenv("TORCHELASTIC_ERROR_FILE", ""))
    if len(own.parents) < 3 or not own.parents[1].is_dir():
        _write(sys.stderr, message)
        return
    import fcntl

    with (own.parents[1] / "first-error").open("a") as shown:
        # The others wait for the lock: once one of them exits, torchrun ends all.
        fcntl.flock(shown, fcntl.LOCK_EX)
        if not os.fstat(shown.fileno()).st_size:
            _write(sys.stderr, message)
            print(message, file=shown, flush=True)


def _write(stream: TextIO, line: str) -> None:
    """Flushes the stream, after the line if there is one. The stream itself may be the fault."""
    try:
        print(line, end="\n" * bool(line), file=stream, flush=True)
    except OSError:
        discard(stream)
