"""A run that can be stopped or killed at any moment, and goes on from its newest checkpoint."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dsv3.checkpoint.hf.assets import companions_of, with_tokenizer
from dsv3.checkpoint.hf.pretrained import save_pretrained
from dsv3.checkpoint.resume.manager import CheckpointManager
from dsv3.checkpoint.resume.step_folder import Position
from dsv3.checkpoint.resume.training_state import TrainingState
from dsv3.data.batches import Sequences
from dsv3.data.tokenizer import Tokenizer
from dsv3.errors import NotFiniteError, UsageError
from dsv3.files import brief, file_error
from dsv3.parallel.launch import on_rank_zero
from dsv3.parallel.state import compute_dtype, parallel_of
from dsv3.training import logs, loop, run_folder
from dsv3.training.trainer import Trainer

SAMPLED_SEQUENCES = 64
# On the weights, but for rounding.
_NO_BEARING = ("micro_batch_size", "eval_every", "eval_batches")


class Run:
    """Every rank makes the same calls, with `out` claimed."""

    def __init__(
        self,
        trainer: Trainer,
        recipe: loop.Recipe,
        data: tuple[Sequences, Sequences | None],
        tokenizer: Tokenizer | None,
        out: Path,
        keep: int,
        data_path: Path | None,
    ) -> None:
        self.trainer, self.recipe, self.data = trainer, recipe, data
        self.tokenizer, self.out, self.mesh = tokenizer, out, parallel_of(trainer.model).mesh
        state = TrainingState(trainer.model, trainer._optim)
        self.series = CheckpointManager(out, state, keep)
        settings = {k: v for k, v in asdict(recipe).items() if k not in _NO_BEARING}
        settings["dtype"] = str(compute_dtype(trainer.model)).removeprefix("torch.")
        settings["data"] = _fingerprint(data[0])
        settings["data_path"] = data_path and str(data_path)
        settings["tokenizer"] = tokenizer and tokenizer.fingerprint()[:16]
        self.position = Position(0, 0, settings, {})
        self.stopped_by = 0  # A signal's number.
        torch.manual_seed(recipe.seed)

    def resume(self) -> bool:
        """Whether there was a checkpoint to go on from. A refusal changes nothing."""
        saved = self.series.resume()
        if saved and saved.step > self.recipe.steps:
            cause = f"the run is at step {saved.step}, past --steps {self.recipe.steps}."
            raise file_error(self.out, f"{cause} Give --steps {saved.step} or more.")
        if saved:
            was, now = saved.settings, self.position.settings
            if was.get("data_path") and not now["data_path"] and saved.step < self.recipe.steps:
                cause = f"the run was trained with --data {brief(was['data_path'])}."
                raise file_error(self.out, f"{cause} Repeat its whole command, with --resume.")
            for message in _changes(was, now):
                warnings.warn(message, stacklevel=1)
            self.series.set_aside_after(saved.step)
            self.position = saved._replace(settings=self.position.settings)
        else:
            on_rank_zero(lambda: run_folder.keep_earlier(self.out))
        on_rank_zero(lambda: logs.rewind(self.out, saved))
        return bool(saved)

    def steps(self, save_every: int, signal: Callable[[], int]) -> Iterator[dict[str, Any]]:
        """Each step's metrics. Once `signal()` is not 0 on some rank, all save and stop."""
        done, sequences, settings, _ = self.position
        try:
            for metrics, load in loop.train(self.trainer, self.recipe, *self.data, done, sequences):
                done, sequences = done + 1, sequences + self.recipe.batch_size
                self.position = Position(done, sequences, settings, metrics)
                self._record_load(load)
                self._after_step(bool(save_every) and done % save_every == 0, signal())
                yield metrics
                if self.stopped_by:
                    return
        except (Exception, GeneratorExit) as error:
            # The save in flight is of a sound step. It can finish only if no rank is lost.
            if isinstance(error, NotFiniteError) or not self.mesh.distributed:
                with suppress(UsageError):
                    self.series.wait()
            raise

    def save_model(self) -> Path:
        target = self.out / run_folder.MODEL
        dtype = compute_dtype(self.trainer.model)
        save_pretrained(self.trainer.model, target, dtype=dtype, tokenizer=self.tokenizer)
        return target

    def _record_load(self, load: torch.Tensor) -> None:
        step, first = self.position.step, self.trainer.model.config.first_k_dense_replace
        if self.mesh.rank == 0 and len(load) and logs.samples_load(step, self.recipe.steps):
            layers = dict(enumerate(load.tolist(), first))
            logs.record(self.out / logs.EXPERT_LOAD, {"step": step, "layers": layers})

    def _after_step(self, due: bool, signal: int) -> None:
        signal, failed = self._greatest_over_ranks(signal, self.series.failed)
        last = self.position.step == self.recipe.steps
        self.stopped_by, ending = 0 if last else signal, last or bool(signal)
        if self.mesh.rank == 0:
            logs.record(self.out / logs.METRICS, self.position.metrics, durably=due or ending)
        try:
            if failed:
                self.series.wait()
            if due or ending:
                files = with_tokenizer(companions_of(self.trainer.model), self.tokenizer)
                self.series.save(self.position, files, wait=ending)
        except UsageError as error:
            if last:  # The model takes a third of the room or less, and is what the run was for.
                with suppress(UsageError):
                    saved = f"The final model was saved in {self.save_model()}."
                    error = UsageError(f"{error} {saved}")
            raise error from None

    def _greatest_over_ranks(self, *numbers: int) -> list[int]:
        """On the host, over Gloo: no GPU is waited for."""
        found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if self.mesh.distributed:
            dist.all_reduce(found, dist.ReduceOp.MAX, self.mesh.cpu_group)
        return found.tolist()


def _fingerprint(data: Sequences) -> str:
    """Of the tokens, not of the path: data may move between machines."""
    digest = hashlib.sha256()
    for index in range(0, len(data), -(-len(data) // SAMPLED_SEQUENCES)):
        for tensor in data.batch(index, 1, None):
            digest.update(tensor.numpy().tobytes())
    return f"{len(data)} sequences, {digest.hexdigest()[:16]}"


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in (name for name in new if name in old and old[name] != new[name]):
        if name in ("data", "tokenizer"):
            yield f"The {name} is not the one that the checkpoint was trained with."
        elif name != "data_path":
            was, now = ("the default" if v is None else brief(v) for v in (old[name], new[name]))
            effect = ", which moves the learning rate's schedule" * name.endswith("steps")
            yield f"--{name.replace('_', '-')} was {was} and is now {now}{effect}."
