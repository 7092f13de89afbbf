"""The folder that a run writes into."""

import os
import shlex
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from dsv3.checkpoint.resume.manager import CHECKPOINTS
from dsv3.checkpoint.resume.step_folder import step_folders
from dsv3.files import file_error
from dsv3.parallel.launch import on_rank_zero
from dsv3.run_states import ADAPTER_CONFIG, CONFIG, is_step_folder
from dsv3.training.logs import EXPERT_LOAD, METRICS, writing

MODEL, PROFILE, TENSORBOARD, LOCK = "model", "profile", "tensorboard", ".lock"
ADAPTER = "adapter"
RUNS, COMMAND = Path("runs"), "command.sh"
LOCK_SECONDS = 1  # For a run that was just killed to let go.


def check(out: Path | None, resume: bool) -> None:
    """What can be refused before the model is built."""
    if out and out.exists() and not out.is_dir():
        raise file_error(out, "this is a file; give --out a folder.")
    if out and (is_step_folder(out) or step_folders(out)):
        run = out.resolve().parents[is_step_folder(out)]
        raise file_error(out, f"this is among a run's checkpoints; give --out the run, {run}.")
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


def resuming(command: str, out: Path) -> str:
    return f"{command} --resume --out {shlex.quote(str(out.absolute()))}"


def keep_command(out: Path, command: str) -> None:
    with writing(out / COMMAND):
        (out / COMMAND).write_bytes(os.fsencode(f"{resuming(command, out)}\n"))


def keep_earlier(out: Path) -> None:
    """Starting over must not lose a model or an adapter that no checkpoint stands behind.

    It stays in place as well, since it may be the one that the run starts from.
    """
    marks = {MODEL: CONFIG, ADAPTER: ADAPTER_CONFIG}
    if not (results := [name for name, mark in marks.items() if (out / name / mark).exists()]):
        return
    kept = next(path for n in count(1) if not (path := out / f"earlier-{n}").exists())
    for name in results:
        shutil.copytree(out / name, kept / name, copy_function=_link)
    for name in METRICS, EXPERT_LOAD, COMMAND:
        if (out / name).exists():
            (out / name).rename(kept / name)
    message = f"{out / results[0]} will be replaced when this run ends. It is kept in {kept}."
    warnings.warn(message, stacklevel=1)


def _link(source: str, target: str) -> None:
    """Saving replaces files and never rewrites them, so a hard link is as good as a copy."""
    try:
        os.link(Path(source).resolve(), target)
    except OSError:
        shutil.copy2(source, target)


def _refuse_a_run(out: Path) -> None:
    if any((out / name).exists() for name in (METRICS, MODEL, ADAPTER, CHECKPOINTS)):
        fix = "choose another --out, or add --resume to start it over"
        if step_folders(out / CHECKPOINTS):
            fix = "add --resume to go on, or choose another --out"
        raise file_error(out, f"this folder already holds a run; {fix}.")


def _create(out: Path | None) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        folder = out or RUNS / (stamp if number == 1 else f"{stamp}-{number}")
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
