"""A run's checkpoints: saved in the background, the newest few kept, the newest whole one resumed.

A checkpoint is written under a hidden name, and renamed to `step-N` once every byte is on disk.
An old one is renamed back before it is deleted. So at every moment each `step-N` is whole.
"""

import shlex
import shutil
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from dsv3.checkpoint.adapter.base import base_of
from dsv3.checkpoint.hf.assets import remember_companions
from dsv3.checkpoint.ranks import Ranks
from dsv3.checkpoint.resume import chunks
from dsv3.checkpoint.resume.step_folder import (
    DamagedError,
    Position,
    StepFolder,
    seal,
    step_folders,
    sync_folder,
)
from dsv3.checkpoint.resume.training_state import TrainingState
from dsv3.files import file_error
from dsv3.lora.attach import lora_of
from dsv3.parallel.shards import LocalShard

T = TypeVar("T")
CHECKPOINTS, PARTIAL = "checkpoints", ".partial-"


def newest_whole(paths: list[Path], read: Callable[[Path], T]) -> T:
    """What `read` gives for the first of `paths` that is not damaged."""
    for path in paths:
        try:
            return read(path)
        except DamagedError as error:
            if path == paths[-1]:
                raise DamagedError(
                    f"{error} No other checkpoint there is whole. Restore one from a copy, or "
                    "begin a new run in another folder."
                ) from None
            warnings.warn(f"{error} Skipping it.", stacklevel=2)
    raise ValueError("There are no checkpoints to choose from.")


def newest_readable(out: Path) -> StepFolder | None:
    """The run's newest checkpoint that opens. Its data files are not checked."""
    for path in step_folders(out / CHECKPOINTS):
        with suppress(DamagedError):
            return StepFolder(path)
    return None


def after_a_full_disk(out: Path) -> str:
    """What to do once a file of the run in `out` could not be written."""
    whole = step_folders(out / CHECKPOINTS)
    then = f"goes on from {whole[0].name}, which is whole" if whole else "starts from step 1"
    flags = f"--resume --out {shlex.quote(str(out))}"
    return f"Make room or lift the limit; then repeat the command with {flags} and it {then}."


class CheckpointManager:
    """Every rank must make the same calls. Nothing else may be writing into `out`."""

    def __init__(self, out: Path, state: TrainingState, keep: int) -> None:
        self.folder, self.state, self.keep = out / CHECKPOINTS, state, keep
        self.ranks = Ranks(state.model, "checkpoint")
        # A rank of a killed run may still be writing, so no two runs share this name.
        self.partial = self.folder / (PARTIAL + self.ranks.gather(uuid.uuid4().hex)[0])
        self.saving: Future[None] | None = None
        self.ranks.together(self._sweep, first_only=True)

    def resume(self) -> StepFolder | None:
        """Fills the state from the newest whole checkpoint. It changes no file."""
        paths = self.ranks.gather(step_folders(self.folder) if self.ranks.rank == 0 else None)[0]
        return newest_whole(paths, self._load) if paths else None

    def set_aside_after(self, step: int) -> None:
        """Renames what `resume` skipped, which must not count among those that are kept."""

        def rename() -> None:
            for path in step_folders(self.folder):
                if int(path.name.removeprefix("step-")) > step:
                    path.rename(_unused(path.with_name(f"damaged-{path.name}")))

        self._on_rank_zero(rename)

    def save(self, position: Position, companions: Mapping[str, bytes], wait: bool) -> None:
        """Unless it is to `wait`, it returns once the state has been copied to the host."""
        self.wait()
        own = self.state.own_chunks()
        if wait:
            self._write(own, position, companions)
            return
        own = [chunk._replace(tensor=chunk.tensor.to("cpu", copy=True)) for chunk in own]
        saving: Future[None] = Future()
        self.saving = saving

        def write() -> None:
            try:
                self._write(own, position, companions)
                saving.set_result(None)
            except Exception as error:
                saving.set_exception(error)

        threading.Thread(target=write, name="checkpoint", daemon=True).start()

    @property
    def failed(self) -> bool:
        """Whether this rank has learnt that `wait` will raise."""
        return bool(self.saving and self.saving.done() and self.saving.exception())

    def wait(self) -> None:
        saving, self.saving = self.saving, None
        if saving:
            saving.result()

    def _load(self, path: Path) -> StepFolder:
        folder = self.ranks.together(lambda: StepFolder(path))
        folder.require_model(self.state.model.config)
        folder.require_adapter(lora_of(self.state.model), base_of(self.state.model))
        self.ranks.together(lambda: folder.verify(self.ranks.rank, self.ranks.size))
        self.ranks.together(lambda: self.state.require_optimizer(folder))
        self.state.make_moments(folder.position.step)

        def restore() -> None:
            with folder.reading():
                if int(path.name.removeprefix("step-")) != folder.position.step:
                    raise ValueError(f"it holds step {folder.position.step}")
                self.state.restore(folder.reader)

        self.ranks.together(restore)
        self.state.optim.masters.publish()
        remember_companions(self.state.model, path, carried=self.ranks.rank == 0)
        return folder

    def _write(
        self, own: list[LocalShard], position: Position, companions: Mapping[str, bytes]
    ) -> None:
        def publish() -> None:
            model = self.state.model
            adapter = lora_of(model), base_of(model)
            seal(self.partial, sums, position, model.config, companions, *adapter)
            self.partial.rename(self.folder / f"step-{position.step}")
            sync_folder(self.folder)
            for path in step_folders(self.folder)[self.keep :]:
                path.rename(self.folder / (PARTIAL + uuid.uuid4().hex))

        try:
            with self._writing():
                written = chunks.write(self.partial, own, self.ranks.group)
            sums = {name: s for found in self.ranks.gather(written) for name, s in found.items()}
            self._on_rank_zero(publish)
        finally:
            if self.ranks.rank == 0:
                self._sweep()

    def _sweep(self) -> None:
        for path in self.folder.glob(PARTIAL + "*"):
            shutil.rmtree(path, ignore_errors=True)

    def _on_rank_zero(self, step: Callable[[], None]) -> None:
        def write() -> None:
            with self._writing():
                step()

        self.ranks.together(write, first_only=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"a checkpoint cannot be written: {error.strerror or error}."
            fix = after_a_full_disk(self.folder.parent)
            raise file_error(self.folder, f"{cause} {fix}") from None


def _unused(path: Path) -> Path:
    """The first of NAME, NAME.1, NAME.2, ... that does not exist."""
    name, number = path.name, 0
    while path.exists():
        number += 1
        path = path.with_name(f"{name}.{number}")
    return path
