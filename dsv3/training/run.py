"""A run that can be stopped or killed at any moment, and goes on from its newest checkpoint."""

import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dsv3.checkpoint.adapter.writing import save_adapter
from dsv3.checkpoint.hf.assets import companions_of, with_tokenizer
from dsv3.checkpoint.hf.pretrained import save_pretrained
from dsv3.checkpoint.resume.manager import CheckpointManager, after_a_full_disk
from dsv3.checkpoint.resume.step_folder import Position, StepFolder
from dsv3.checkpoint.resume.training_state import TrainingState
from dsv3.data.batches import Sequences
from dsv3.data.tokenizer import Tokenizer
from dsv3.errors import NotFiniteError, UsageError
from dsv3.lora.attach import lora_of
from dsv3.parallel.launch import on_rank_zero
from dsv3.parallel.state import compute_dtype, parallel_of
from dsv3.training import fingerprints, logs, loop, run_folder
from dsv3.training.trainer import Trainer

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
        origin: dict[str, Any],
    ) -> None:
        """`origin` joins the checkpoints' settings: the `command`, `data_path` and `tokens`."""
        self.trainer, self.recipe, self.data = trainer, recipe, data
        self.tokenizer, self.out, self.mesh = tokenizer, out, parallel_of(trainer.model).mesh
        state = TrainingState(trainer.model, trainer._optim)
        self.series = CheckpointManager(out, state, keep)
        settings = {k: v for k, v in asdict(recipe).items() if k not in _NO_BEARING}
        settings["dtype"] = str(compute_dtype(trainer.model)).removeprefix("torch.")
        settings["data"] = fingerprints.of_sequences(data[0])
        settings["tokenizer"] = tokenizer and tokenizer.fingerprint()[:16]
        self.position = Position(0, 0, settings | origin, {})
        self.stopped_by = 0  # A signal's number.
        torch.manual_seed(recipe.seed)

    def resume(self, review: Callable[[StepFolder, dict[str, Any]], None]) -> bool:
        """Whether there was a checkpoint to go on from. If `review` refuses it, nothing changes."""
        saved = self.series.resume()
        if saved:
            review(saved, self.position.settings)
            self.position = saved.position._replace(settings=self.position.settings)
            if self.position.step == self.recipe.steps:  # No step will try these weights.
                self._require_finite()
            self.series.set_aside_after(self.position.step)
        else:
            on_rank_zero(lambda: run_folder.keep_earlier(self.out))
        on_rank_zero(lambda: logs.rewind(self.out, self.position if saved else None))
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
        """The folder of the final model or, with LoRA, of the final adapter."""
        model = self.trainer.model
        target = self.out / (run_folder.ADAPTER if lora_of(model) else run_folder.MODEL)
        try:
            if lora_of(model):
                save_adapter(model, target, tokenizer=self.tokenizer)
            else:
                save_pretrained(model, target, dtype=compute_dtype(model), tokenizer=self.tokenizer)
        except UsageError as error:  # Its advice to choose another folder would lose the run.
            cause, disk, _ = str(error).partition(" Choose a folder that has room")
            raise UsageError(f"{cause} {after_a_full_disk(self.out)}") if disk else error from None
        return target

    def _record_load(self, load: torch.Tensor) -> None:
        step, config = self.position.step, self.trainer.model.config
        if self.mesh.rank == 0 and len(load) and logs.samples_load(step, self.recipe.steps):
            layers = dict(zip(filter(config.has_experts, count()), load.tolist(), strict=False))
            logs.record(self.out / logs.EXPERT_LOAD, {"step": step, "layers": layers})

    def _after_step(self, due: bool, signal: int) -> None:
        signal, failed = self._greatest_over_ranks(signal, self.series.failed)
        last = self.position.step == self.recipe.steps
        self.stopped_by, ending = 0 if last else signal, last or bool(signal)
        if self.mesh.rank == 0:
            logs.record(self.out / logs.METRICS, self.position.metrics, durably=due or ending)
        self._require_finite(try_weights=due or ending)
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

    def _require_finite(self, try_weights: bool = True) -> None:
        """No step has tried the newest weights yet, so they are tried before they are saved."""
        step, sequences, _, metrics = self.position
        try:
            if not math.isfinite(metrics.get("eval_loss", 0)):
                raise NotFiniteError(f"The held-out loss is {metrics['eval_loss']}.")
            if try_weights:
                loop.require_finite(self.trainer, self.recipe, self.data[0], sequences)
        except NotFiniteError as error:
            cause = str(error).removesuffix(" The weights were not updated.")
            raise NotFiniteError(
                f"Step {step}: after its update, the model's results are not finite, so it was "
                f"not saved. {cause} To try again, repeat the command with a lower --lr and "
                f"--resume --out {shlex.quote(str(self.out))}"
            ) from None

    def _greatest_over_ranks(self, *numbers: int) -> list[int]:
        """On the host, over Gloo: no GPU is waited for."""
        found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if self.mesh.distributed:
            dist.all_reduce(found, dist.ReduceOp.MAX, self.mesh.cpu_group)
        return found.tolist()
