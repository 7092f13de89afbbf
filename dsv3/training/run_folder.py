"""The folder that a run writes into."""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from dsv3.checkpoint.series import CHECKPOINTS
from dsv3.files import file_error
from dsv3.parallel.launch import on_rank_zero
from dsv3.training.logs import METRICS

MODEL, PROFILE, TENSORBOARD, LOCK = "model", "profile", "tensorboard", ".lock"
LOCK_SECONDS = 1  # For a run that was just killed to let go.


def check(out: Path | None, resume: bool) -> None:
    """What can be refused before the model is built."""
    if out and out.exists() and not out.is_dir():
        raise file_error(out, "this is a file; give --out a folder.")
    if out and (out / LOCK).exists():
        with _locked(out):
            pass
    if out and not resume:
        _refuse_a_run(out)


@contextmanager
def claimed(out: Path | None, resume: bool) -> Iterator[Path]:
    """`out`, or else a new folder named for the time. Rank 0 keeps other runs out of it."""

    def claim() -> Path:
        folder = _create(out)
        stack.enter_context(_locked(folder))
        if not resume:
            _refuse_a_run(folder)
        return folder

    with ExitStack() as stack:
        yield on_rank_zero(claim)


def _refuse_a_run(out: Path) -> None:
    if any((out / name).exists() for name in (METRICS, MODEL, CHECKPOINTS)):
        cause = "this folder already holds a run; add --resume to go on, or choose another --out."
        raise file_error(out, cause)


def _create(out: Path | None) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        folder = out or Path("runs", stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir(parents=True, exist_ok=bool(out))
        except OSError as error:
            if out or not folder.is_dir():
                raise file_error(folder, f"{error.strerror}; choose another --out.") from None
        else:
            break
    return folder


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however it ends."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(out / LOCK, timeout=LOCK_SECONDS))
        except Timeout:
            cause = "another run is writing here; stop it first, or choose another --out."
            raise file_error(out, cause) from None
        except NotImplementedError:
            message = f"{out} cannot be locked, so nothing keeps a second run out of it."
            warnings.warn(message, stacklevel=1)
        except OSError as error:
            raise file_error(out, f"{error.strerror}; choose another --out.") from None
        yield
