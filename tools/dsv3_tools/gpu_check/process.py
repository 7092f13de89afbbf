"""Running one step in a process of its own, for a limited time."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from dsv3_tools.gpu_check.plan import ROOT, Step
from dsv3_tools.gpu_check.results import LATE, OK, Result

GRACE = 8  # Seconds that a step has, once interrupted, to print what it has found.
KEPT_BYTES = 2**18  # Of the end of each output.
NO_TESTS = 5  # pytest's status, as when a file has fewer tests than processes.


def take(step: Step, seconds: float, cache: Path) -> Result:
    paths = [str(ROOT / folder) for folder in (".", "kernels", "tools")]
    paths += filter(None, [os.getenv("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_CACHE_DIR": str(cache)}
    env |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    command, began = [sys.executable, *step.arguments], time.monotonic()
    with TemporaryFile() as stdout, TemporaryFile() as stderr:
        code = _within(seconds, command, stdout=stdout, stderr=stderr, cwd=ROOT, env=env)
        texts = []
        for file in stdout, stderr:
            file.seek(0)
            texts.append(file.read()[-KEPT_BYTES:].decode(errors="replace"))
    passed = code == 0 or (code == NO_TESTS and "pytest" in step.arguments)
    status = OK if passed else LATE if code is None else f"FAILED (status {code})"
    return Result(shlex.join(["python", *step.arguments]), status, time.monotonic() - began, *texts)


def _within(seconds: float, command: list[str], **options: Any) -> int | None:
    """pytest and `bench` report at their end, so a late step is interrupted before it is killed."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(seconds)
        descendants = _descendants(process.pid)
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        process.kill()
        for pid in descendants:  # One that hangs in a kernel would slow every later step.
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    return None


def _descendants(pid: int) -> list[int]:
    """A process group would miss torchrun's workers, which each start their own."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family[1:]
